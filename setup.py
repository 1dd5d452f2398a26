"""The runtime is built on first use, against the user's own torch, so its sources ship as package data.

`tools/build_wheel.py` adds runtimes that are built already. Those tie the wheel to one Python and one platform.
"""

from pathlib import Path

from setuptools import Distribution, find_packages, setup


class WithRuntimes(Distribution):
    def has_ext_modules(self) -> bool:
        return any(Path("foreach_backend/prebuilt").glob("*.so"))


setup(
    packages=find_packages(include=["foreach_backend*"]),
    package_data={"foreach_backend": ["py.typed", "jit/native.pyi", "csrc/**/*.h", "csrc/**/*.cpp", "prebuilt/*.so"]},
    include_package_data=False,
    distclass=WithRuntimes,
)
