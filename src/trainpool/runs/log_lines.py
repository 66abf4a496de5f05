"""Tell whose a line of a task's log is: a rank's, or that of KFP's executor about itself."""

import re

_RANK = re.compile(r"\[rank (\d{1,9})\] ")
_CHATTER = re.compile(
    r"\[KFP Executor [^\]]* (INFO|WARNING)\]: (Looking for component|--component_module_path is"
    r"|Loading KFP component|Got executor_input:|Wrote executor output|Did not write output"
    r"|.*[Aa]utomatic .*preview)"
    r"|(\[install\] )?WARNING: Running pip as the 'root' user"
)


def split_rank(line: str) -> tuple[int | None, str]:
    found = _RANK.match(line)
    return (int(found[1]), line[found.end() :]) if found else (None, line)


class Chatter:
    """Recognises, in one execution's lines, what pip and KFP's executor always say."""

    def __init__(self) -> None:
        # The ranks that are in the middle of printing their executor input.
        self.dumping: set[int | None] = set()

    def has(self, rank: int | None, text: str) -> bool:
        if rank in self.dumping:
            if text.rstrip() == "}":
                self.dumping.remove(rank)
            # Standard error may come in between.
            return text.startswith(("{", "}", "    "))
        found = _CHATTER.match(text)
        if found and found[2] == "Got executor_input:":
            self.dumping.add(rank)
        return bool(found)
