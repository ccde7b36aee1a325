"""Maps the two package roots. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=find_packages(include=["megalm", "megalm.*"]) + find_packages("kernels"),
    package_dir={"megalm": "megalm", "megalm_kernels": "kernels/megalm_kernels"},
    package_data={"megalm": ["py.typed"], "megalm.metrics": ["devices.toml"], "megalm.data.rows.template": ["*.jinja"]},
)
