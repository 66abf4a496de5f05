"""What each Python that a test starts does first. `make` installs it in .venv, with a .pth file.

The tests spend most of their time on imports, and this takes out two kinds that check nothing.
"""

import gc
import os
import sys


class NoXgboostForPreviews:
    """For any model, KFP imports XGBoost where it is installed, and few images have it."""

    @staticmethod
    def find_spec(name, *_):
        frame = sys._getframe() if name == "xgboost" else None
        while frame := frame and frame.f_back:
            if frame.f_code.co_name == "_install_save_hooks":
                raise ModuleNotFoundError(name=name)


gc.set_threshold(100_000)
if "TRAINPOOL_TEST_WITH_XGBOOST" not in os.environ:
    sys.meta_path.insert(0, NoXgboostForPreviews)
