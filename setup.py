"""Package layout. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# configs/ and envs/ stand at the top of the checkout, where people look for them, and are
# installed inside the package. Builds that users keep in envs/ are left out.
setup(
    packages=[
        *find_packages(include=["unity_rl", "unity_rl.*"]),
        "unity_rl.configs",
        "unity_rl.envs",
        "unity_rl.envs.scenes",
    ],
    package_dir={"unity_rl": "unity_rl", "unity_rl.configs": "configs", "unity_rl.envs": "envs"},
    package_data={"unity_rl": ["py.typed", "viz/*.html"], "unity_rl.configs": ["*.yaml"]},
    include_package_data=False,
)
