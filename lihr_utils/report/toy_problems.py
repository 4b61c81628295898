"""The old notebooks' way to study/toy_problems.py."""

from lihr_utils.study.toy_problems import *  # noqa: F403
