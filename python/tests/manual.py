"""Checks the types of the examples in these pages, and runs them. Only their images are changed."""

import os
import re
import subprocess
import sys
from pathlib import Path

image = f'image="{os.environ["REGISTRY"]}/tools"'
for number, page in enumerate(sys.argv[1:]):
    blocks = re.findall(
        r"^```python\n(.*?)^```", Path(page).read_text(), re.DOTALL | re.MULTILINE
    )
    assert blocks, page
    code = re.sub(r'image="[^"]*"', image, "\n".join(blocks))
    code = code.replace("@gpumart.function(", f"@gpumart.function({image}, ")
    Path(f"page{number}.py").write_text(code)
    for check in (["-m", "mypy", "--strict"], []):
        subprocess.run([sys.executable, *check, f"page{number}.py"], check=True)
