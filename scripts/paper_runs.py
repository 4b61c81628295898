"""Train the runs on a + b that the project commits at the paper's size, the most telling first.

`./run_all.sh --profile paper` would train these too, among hundreds of others. Ctrl-C is safe.
Afterwards, `lihr publish --profile paper` promotes them.
"""

from lihr_utils.study.grid import Arm
from lihr_utils.study.study import Study

ARMS = [
    Arm("weight_decay"),
    Arm("lihr_rand"),
    Arm("lihr_rand", partners="random"),
    Arm("lihr_rand", alpha=0.0),
    *map(Arm, ["nso", "lihr_max", "data_aug", "grok_transfer", "dropout", "sam", "frob_sam"]),
]

if __name__ == "__main__":
    study = Study("paper", train=True)
    study.run("by_script", study.grid(["add"], ARMS))
