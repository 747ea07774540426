"""Refuses a framework that is too old, before its adapter fails on something that it lacks."""

import re


def require(framework: str, found: str, oldest: tuple[int, int]) -> None:
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < oldest:
        raise ImportError(f"kernrt needs {framework} {oldest[0]}.{oldest[1]} or later, and found {found}")
