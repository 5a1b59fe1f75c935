"""Run every case of every topic, or the ones named."""

import pkgutil
import sys
import warnings
from importlib import import_module

import benchmarks


def main(topic: str | None = None, *names: str) -> None:
    warnings.simplefilter("ignore")
    modules = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
    for module in [topic] if topic else [name for name in modules if name != "__main__"]:
        cases = getattr(import_module(f"benchmarks.{module}"), "CASES", {})
        for name in names or cases:
            print(f"\n## {module} {name}\n", flush=True)
            cases[name]()


if __name__ == "__main__":
    main(*sys.argv[1:])
