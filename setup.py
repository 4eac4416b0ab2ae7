"""The one compiled file. Where it cannot be built, abreast is installed without it."""

import sys
import sysconfig

from setuptools import Extension, setup

EXCHANGE = Extension(
    "abreast.comm.backends._exchange",
    ["src/abreast/comm/backends/exchange.c"],
    # No fused multiply-add, which would round otherwise than torch does.
    extra_compile_args=["-O3", "-fopenmp-simd", "-ffp-contract=off", "-fno-fast-math"],
    py_limited_api=True,
    optional=True,
)

# Shared memory needs Linux, and a Python without the GIL has no limited API.
if sys.platform == "linux" and not sysconfig.get_config_var("Py_GIL_DISABLED"):
    setup(ext_modules=[EXCHANGE], options={"bdist_wheel": {"py_limited_api": "cp310"}})
else:
    setup()
