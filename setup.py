"""The runtime is built on first use, against the user's own torch, so its sources ship as package data."""

from setuptools import find_packages, setup

setup(
    packages=find_packages(include=["foreach_backend*"]),
    package_data={"foreach_backend": ["py.typed", "jit/native.pyi", "csrc/**/*.h", "csrc/**/*.cpp"]},
    include_package_data=False,
)
