# A day's work, as a script or as a notebook. The test kills a provider at `now a host dies`.
# %%
import os
import socket
import time

import gpumart

IMAGE = os.environ["REGISTRY"] + "/tools"

# %%
if os.path.exists("task.yaml"):
    job = gpumart.run(
        "task.yaml",
        image=os.environ["REGISTRY"] + "/pytorch",
        slice="2g.12gb",
        offline=True,
        budget=50,
    )
    job.wait(follow=True)
    assert (job.outputs() / "model/model.safetensors").stat().st_size > 100 << 20
    assert gpumart.job("finetune").cost() == job.cost() > 0


# %%
@gpumart.function(image=IMAGE, slice="2g.12gb", parallel=3, budget=30)
def square(number):
    if number >= 0:
        print(f"squaring {number}")
    time.sleep(0.2)
    return number * number, socket.gethostname()


while len({host for _, host in square.map([-1] * 30)}) < 3:
    pass

# %%
squares = []
for result, _ in square.map(range(100)):
    squares.append(result)
    if len(squares) == 10:
        print("now a host dies", flush=True)
assert squares == [number * number for number in range(100)]

# %%
server = ["python3", "-m", "http.server", "8000"]
with gpumart.serve(
    image=IMAGE, command=server, port=8000, slice="1g.6gb", budget=5
) as service:
    assert "# A day's work" in service.request("/scenario.py").text
print("all done")
