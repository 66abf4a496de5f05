import json
import os
import sys

with open(sys.argv[1], "w") as file:
    json.dump({"world": int(os.environ["WORLD_SIZE"])}, file)
