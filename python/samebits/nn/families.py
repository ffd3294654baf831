"""Each family of models, as a function from its config to its description."""

from collections.abc import Callable
from typing import Any

import samebits as sb
from samebits.nn.attention import Attention
from samebits.nn.decoder import Decoder, Embedding, Layer
from samebits.nn.gdn import GatedDeltaNet
from samebits.nn.mlp import Experts, Mlp, Moe, Router
from samebits.nn.parts import Body, Linear
from samebits.nn.settings import gated_activation, require_unset, rotary_of, window_of

Family = Callable[[Any], Decoder]


def _decoder(config: Any, layer: Callable[[int], Layer], **fields: Any) -> Decoder:
    return Decoder.of(config, map(layer, range(config.num_hidden_layers)), **fields)


def _dense(config: Any, attention: Callable[[int], Attention]) -> Decoder:
    return _decoder(config, lambda i: Layer.of(config, attention(i), Mlp.of(config)))


def llama(config: Any) -> Decoder:
    return _dense(config, lambda _: Attention.of(config))


def mistral(config: Any) -> Decoder:
    return _dense(config, lambda _: Attention.of(config, window=config.sliding_window))


def mixtral(config: Any) -> Decoder:
    return _decoder(
        config, lambda _: Layer.of(config, Attention.of(config, window=config.sliding_window), Moe.of(config))
    )


def smollm3(config: Any) -> Decoder:
    def attention(i: int) -> Attention:
        rotary = rotary_of(config) if config.no_rope_layers[i] else sb.Rotary(0)  # its true entries use RoPE
        return Attention.of(config, rotary=rotary, window=window_of(config, i))

    return _dense(config, attention)


def granite(config: Any) -> Decoder:
    attention = Attention.of(config, scale=config.attention_multiplier)
    layer = Layer.of(config, attention, Mlp.of(config), scale=config.residual_multiplier)
    return _decoder(
        config, lambda _: layer, input_scale=config.embedding_multiplier, logit_scale=1 / config.logits_scaling
    )


def phi3(config: Any) -> Decoder:
    rotary, qkv = rotary_of(config, partial=True), (Linear("qkv_proj"),)
    attention = Attention.of(config, rotary=rotary, window=config.sliding_window, projections=qkv)
    return _decoder(
        config, lambda _: Layer.of(config, attention, Mlp.of(config, projections=(Linear("gate_up_proj"),)))
    )


def qwen2(config: Any) -> Decoder:
    return _dense(config, lambda i: Attention.of(config, window=window_of(config, i)))


def qwen3(config: Any) -> Decoder:
    return _dense(config, lambda i: Attention.of(config, window=window_of(config, i), norm_offset=0))


def _qwen_mlp(config: Any, i: int, moe: Moe) -> Body:
    is_dense = i in config.mlp_only_layers or not config.num_experts or (i + 1) % config.decoder_sparse_step
    return Mlp.of(config) if is_dense else moe


def qwen3_moe(config: Any) -> Decoder:
    attention = Attention.of(config, window=config.sliding_window, norm_offset=0)
    moe = Moe.of(config, normalize=config.norm_topk_prob)
    return _decoder(config, lambda i: Layer.of(config, attention, _qwen_mlp(config, i, moe)))


def _hybrid(config: Any, mlp: Callable[[int], Body], *projections: str) -> Decoder:
    mixers = {
        "full_attention": Attention.of(config, rotary=rotary_of(config, partial=True), norm_offset=1, gated=True),
        "linear_attention": GatedDeltaNet.of(config, *(f"in_proj_{name}" for name in projections)),
    }
    return _decoder(
        config, lambda i: Layer.of(config, mixers[config.layer_types[i]], mlp(i), norm_offset=1), norm_offset=1
    )


def _with_shared_expert(config: Any, **routing: Any) -> Moe:
    return Moe.of(config, Mlp.of(config, "shared_expert"), Linear("shared_expert_gate"), **routing)


def qwen3_next(config: Any) -> Decoder:
    moe = _with_shared_expert(config, normalize=config.norm_topk_prob)
    return _hybrid(config, lambda i: _qwen_mlp(config, i, moe), "qkvz", "ba")


def qwen3_5_text(config: Any) -> Decoder:
    return _hybrid(config, lambda _: Mlp.of(config), "qkv", "z", "b", "a")


def qwen3_5_moe_text(config: Any) -> Decoder:
    return _hybrid(config, lambda _: _with_shared_expert(config), "qkv", "z", "b", "a")


def gpt_oss(config: Any) -> Decoder:
    slope, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    activation = sb.Activation("swiglu", slope=slope, limit=limit, up_offset=1.0, interleaved=True)
    moe = Moe("mlp", Router("router", config.num_experts_per_tok), Experts("experts", activation, transposed=True))
    return _decoder(
        config, lambda i: Layer.of(config, Attention.of(config, window=window_of(config, i), sinks="sinks"), moe)
    )


_POST_NORMS = "post_attention_layernorm", "post_feedforward_layernorm"


def _gemma(config: Any, fields: Callable[[int], dict[str, Any]]) -> Decoder:
    def layer(i: int) -> Layer:
        scale, before = config.query_pre_attn_scalar**-0.5, ("input_layernorm", "pre_feedforward_layernorm")
        attention = Attention.of(config, scale=scale, window=window_of(config, i), **fields(i))
        mlp = Mlp("mlp", gated_activation(config.hidden_activation))
        return Layer.of(config, attention, mlp, before=before, after=_POST_NORMS, norm_offset=1)

    require_unset(config, "use_bidirectional_attention")
    embedding = Embedding("embed_tokens", config.hidden_size**0.5)
    return _decoder(config, layer, norm_offset=1, embedding=embedding, logit_softcap=config.final_logit_softcapping)


def gemma2(config: Any) -> Decoder:
    return _gemma(config, lambda _: {"softcap": config.attn_logit_softcapping})


def gemma3_text(config: Any) -> Decoder:
    require_unset(config, "attn_logit_softcapping")  # transformers ignores it, and vLLM applies it
    return _gemma(config, lambda i: {"rotary": rotary_of(config, i), "norm_offset": 1})


def _olmo(config: Any, fields: Callable[[int], dict[str, Any]]) -> Decoder:
    def layer(i: int) -> Layer:
        attention = Attention.of(config, norm_offset=0, **fields(i))
        return Layer.of(config, attention, Mlp.of(config), before=(), after=_POST_NORMS)

    return _decoder(config, layer)


def olmo2(config: Any) -> Decoder:
    return _olmo(config, lambda _: {})


def olmo3(config: Any) -> Decoder:
    return _olmo(config, lambda i: {"rotary": rotary_of(config, i), "window": window_of(config, i)})


def olmoe(config: Any) -> Decoder:
    require_unset(config, "clip_qkv")
    moe = Moe.of(config, normalize=config.norm_topk_prob)
    return _decoder(config, lambda _: Layer.of(config, Attention.of(config, norm_offset=0), moe))


def glm4(config: Any) -> Decoder:
    attention = Attention.of(config, rotary=rotary_of(config, partial=True, interleaved=True))
    mlp, after = (
        Mlp.of(config, projections=(Linear("gate_up_proj"),)),
        ("post_self_attn_layernorm", "post_mlp_layernorm"),
    )
    return _decoder(config, lambda _: Layer.of(config, attention, mlp, after=after))


def glm4_moe(config: Any) -> Decoder:
    attention = Attention.of(
        config, rotary=rotary_of(config, partial=True), norm_offset=0 if config.use_qk_norm else None
    )
    moe = Moe.of(
        config,
        Mlp.of(config, "shared_experts"),
        scoring="sigmoid",
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        bias="e_score_correction_bias",
        groups=config.n_group,
        top_groups=config.topk_group,
    )
    return _decoder(
        config, lambda i: Layer.of(config, attention, Mlp.of(config) if i < config.first_k_dense_replace else moe)
    )


BUILT_IN: dict[str, Family] = {
    family.__name__: family
    for family in (
        *(llama, mistral, mixtral, smollm3, granite, phi3, gpt_oss, gemma2, gemma3_text, olmo2, olmo3, olmoe),
        *(qwen2, qwen3, qwen3_moe, qwen3_next, qwen3_5_text, qwen3_5_moe_text, glm4, glm4_moe),
    )
}
REGISTERED: dict[str, Family] = {}


def register_family(model_type: str, family: Family) -> None:
    """Adds a family of models.

    Args:
        model_type: That of its configs.
        family: Takes a config, and returns the model's description as a `samebits.nn.Decoder`.
    """
    if not isinstance(model_type, str) or not callable(family):
        raise TypeError("register_family takes a config's model_type, and a function from a config to a Decoder")
    if model_type in BUILT_IN:
        raise ValueError(f"model_type is {model_type!r}, which is built in; give your config a model_type of its own")
    REGISTERED[model_type] = family


def describe(config: Any) -> Decoder:
    """The description of the model that has this config."""
    if family := BUILT_IN.get(config.model_type) or REGISTERED.get(config.model_type):
        if not isinstance(decoder := family(config), Decoder):
            raise TypeError(f"the family {config.model_type!r} returned a {type(decoder).__name__}, and not a Decoder")
        return decoder
    if getattr(config, "kv_lora_rank", None):
        raise ValueError(f"{config.model_type!r} uses multi-head latent attention (MLA), which is unsupported")
    raise ValueError(f"{config.model_type!r} is an unsupported model family, which register_family may add")
