"""The compiled files. Where they cannot be built, abreast is installed without them."""

import sys
import sysconfig

from setuptools import Extension, setup

EXTENSIONS = [
    Extension(
        f"abreast.{package}._{name}",
        [f"src/abreast/{package.replace('.', '/')}/{name}.c"],
        # No fused multiply-add, which would round otherwise than torch does.
        extra_compile_args=["-O3", "-fopenmp-simd", "-ffp-contract=off", "-fno-fast-math"],
        libraries=["m"],
        py_limited_api=True,
        optional=True,
    )
    for package, name in [("comm.backends", "exchange"), ("model", "norm_kernels")]
]

# Shared memory needs Linux, and a Python without the GIL has no limited API.
if sys.platform == "linux" and not sysconfig.get_config_var("Py_GIL_DISABLED"):
    setup(ext_modules=EXTENSIONS, options={"bdist_wheel": {"py_limited_api": "cp310"}})
else:
    setup()
