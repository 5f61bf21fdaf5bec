from unittest import mock


def build_plain(config):
    """A built-in policy before its CPU kernels are swapped in."""
    with mock.patch("paceline.device.kernel_swap.use_cpu_kernels", lambda model: model):
        return config.build()
