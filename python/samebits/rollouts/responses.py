"""The rollouts in a response of vLLM's server, to a completion or to a chat."""

from collections.abc import Iterator, Mapping
from typing import Any

from samebits.rollouts.record import Rollout, shown


def is_response(value: Mapping[str, Any]) -> bool:
    is_record = "prompt_ids" in value
    is_from_batch = "custom_id" in value and "response" in value
    return not is_record and (is_from_batch or "choices" in value or bool(value.get("error")))


def from_response(response: Mapping[str, Any], place: str) -> Iterator[Rollout]:
    """One for each choice, and one for each prompt that has log-probabilities. A response has no temperature."""
    if error := response.get("error"):
        raise ValueError(f"the server answered with an error: {shown(_member(error, 'message') or error)}")
    if "choices" not in response:  # `vllm run-batch` wraps each
        response = _member(response["response"], "body")
    choices = _member(response, "choices")
    if not isinstance(choices, list) or not all(isinstance(choice, dict) for choice in choices):
        raise ValueError(f"choices is {shown(choices)}; it must be a list of objects")
    if response.get("object") == "chat.completion.chunk" or not all(
        each.get("finish_reason", True) for each in choices
    ):
        raise ValueError('it is a piece of a streamed response; request it without "stream"')

    for index, choice in enumerate(choices):
        is_chat = "message" in choice
        holder = response if is_chat else choice  # of the prompt
        prompt, tokens = _member(holder, "prompt_token_ids"), _member(choice, "token_ids")
        logprobs = _chat_logprobs(choice) if is_chat else _member(choice.get("logprobs"), "token_logprobs")
        scored = _prompt_logprobs(holder, prompt) if index == 0 or not is_chat else None
        _check_request(prompt, tokens, scored if logprobs is None else logprobs, is_chat)

        own = place if len(choices) == 1 else f"{place}, choice {index}"
        if isinstance(logprobs, list) and logprobs[:1] == [None]:  # with "echo", vLLM 0.26 puts the prompt's first
            scored, logprobs = logprobs[1 : len(prompt)], logprobs[len(prompt) :] or None
        if scored is not None:  # vLLM never applies the temperature to these
            yield Rollout(prompt[:1], prompt[1:], scored, 1.0, place=f"{place if is_chat else own}, prompt")
        if logprobs is not None:
            yield Rollout(prompt, tokens, logprobs, place=own)


def _member(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def _check_request(prompt: Any, tokens: Any, logprobs: Any, is_chat: bool) -> None:
    lacking = {}
    if not (isinstance(prompt, list) and isinstance(tokens, list)):
        lacking["token ids"] = '"return_token_ids": true'
    if logprobs is None:
        lacking["log-probabilities"] = '"logprobs": true' if is_chat else '"logprobs": 0'
    if lacking:
        raise ValueError(
            f"the response has no {' and no '.join(lacking)}; request it with {' and '.join(lacking.values())}"
        )


def _chat_logprobs(choice: Mapping[str, Any]) -> Any:
    content = _member(choice.get("logprobs"), "content")
    return [_member(step, "logprob") for step in content] if isinstance(content, list) else None


def _prompt_logprobs(holder: Mapping[str, Any], prompt: Any) -> list[Any] | None:
    """Each step maps token ids, the prompt's own among them, to their log-probabilities. The first step is null."""
    steps = holder.get("prompt_logprobs")
    if not (isinstance(steps, list) and isinstance(prompt, list)):
        return None
    pairs = zip(steps[1:], prompt[1:], strict=False)
    logprobs = [_member(_member(step, str(token)), "logprob") for step, token in pairs]
    if None in logprobs:
        raise ValueError(f"prompt_logprobs[{logprobs.index(None) + 1}] lacks the token that prompt_token_ids has there")
    return logprobs
