"""Runs a file's `# %%` cells in a real Jupyter kernel, and prints their output as it comes.

A cell that begins with `# %% interrupt` is interrupted at its first output, and one that begins
with `# %% restart` runs in a new kernel.
"""

import sys
from pathlib import Path

from jupyter_client.manager import start_new_kernel

kernel, client = start_new_kernel()
try:
    for cell in Path(sys.argv[1]).read_text().split("# %%")[1:]:
        action, _, code = cell.partition("\n")
        if action == " restart":
            kernel.restart_kernel(now=True)
            client.wait_for_ready()
        interrupts = [kernel.interrupt_kernel] if action == " interrupt" else []

        def show(message, interrupts=interrupts):
            content = message["content"]
            print(content.get("text", content.get("evalue", "")), end="", flush=True)
            if interrupts and content.get("name") == "stdout":
                interrupts.pop()()

        reply = client.execute_interactive(code, output_hook=show, stop_on_error=False)[
            "content"
        ]
        expected = "KeyboardInterrupt" if action == " interrupt" else None
        assert reply.get("ename") == expected, "\n".join(reply.get("traceback", [code]))
finally:
    kernel.shutdown_kernel()
