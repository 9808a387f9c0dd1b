import re

from support.servers import ROOT


def example(start):
    """The code block of docs/deployment.md that starts so."""
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
    (block,) = (block for block in blocks if block.startswith(start))
    return block
