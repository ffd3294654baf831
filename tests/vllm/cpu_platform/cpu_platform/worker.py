import contextlib
import types

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401 (vLLM's own stand-ins for streams, events and pinned memory)
from triton.runtime import interpreter
from vllm.v1.worker import gpu_worker, worker_base
from vllm.v1.worker.cpu import buffer_utils

buffer_utils.is_uva_available = lambda: True
_patch_tensor = interpreter._patch_lang_tensor


def _with_index(tensor, scope):
    """Triton 3.6 calls `int` on an array of one element, which new versions of NumPy refuse."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


interpreter._patch_lang_tensor = _with_index


class CpuWorker(gpu_worker.Worker):
    def init_device(self):
        from vllm.v1.worker.gpu import model_runner

        # Only GPUs have vLLM's exchange of tokens between experts, which the plugin doesn't use.
        model_runner.get_ep_all2all_manager = lambda: types.SimpleNamespace(support_fault_tolerance=False)
        self.device = torch.device("cpu")
        place = self.rank, self.distributed_init_method, self.local_rank
        gpu_worker.init_worker_distributed_environment(self.vllm_config, *place, "gloo")
        self.model_runner = model_runner.GPUModelRunner(self.vllm_config, self.device)

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def determine_available_memory(self):
        self.model_runner.model.kernels("sm_90a")  # which a GPU would compile
        return self.cache_config.kv_cache_memory_bytes or 2**26

    def compile_or_warm_up_model(self):
        return worker_base.CompilationTimes(0, 0)
