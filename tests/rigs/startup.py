"""What each Python that a test starts does first. `make` installs it in .venv, with a .pth file.

The tests spend most of their time on importing torch and on collecting its objects.
"""

import atexit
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


if "TRAINPOOL_TEST_PLAIN_PYTHON" not in os.environ:
    gc.set_threshold(100_000)
    # The last collection takes a third of a short rank's time.
    atexit.register(gc.freeze)
    # Python clears a module that is still held at exit, so the script's open files are flushed.
    main = sys.modules["__main__"]
    sys.meta_path.insert(0, NoXgboostForPreviews)
