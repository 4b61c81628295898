"""Train what is missing of the small transformer's tables at the paper's size, the most telling
first. Ctrl-C is safe, and the next call resumes. `lihr publish --profile paper` promotes the runs.
"""

import sys

from lihr_utils.backends import open_backend
from lihr_utils.cli.first_minutes import train_queue
from lihr_utils.profiles import load_profile
from lihr_utils.profiles.paper_queue import transformer_queue
from lihr_utils.study.folders import result_folders

if __name__ == "__main__":
    queue, store = transformer_queue(load_profile("paper")), result_folders("paper").store()
    sys.exit("\n".join(train_queue(queue, store, open_backend())) or 0)
