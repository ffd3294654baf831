import torch
from vllm.platforms.interface import Platform, PlatformEnum


def constant(value):
    return classmethod(lambda *_, **__: value)


class CpuPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key, dist_backend, simple_compile_backend = "CPU", "gloo", "eager"

    set_device = manual_seed_all = import_kernels = constant(None)
    get_device_name, get_current_memory_usage, num_compute_units = constant("cpu"), constant(0), constant(1)
    is_pin_memory_available, support_hybrid_kv_cache = constant(False), constant(True)
    inference_mode = staticmethod(torch.no_grad)

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "cpu_platform.worker.CpuWorker"
        config.parallel_config.disable_custom_all_reduce = True
