# What an interrupt and a restart of a notebook's kernel leave running.
# %%
import os
import time

import gpumart

small = {"image": os.environ["REGISTRY"] + "/tools", "slice": "1g.6gb", "budget": 5}
forever = {"command": "echo begun; sleep 9999", "no_upload": True, "grace": 1, **small}
kept, unnamed = gpumart.run(name="kept", **forever), gpumart.run(**forever)


@gpumart.function(idle="1h", **small)
def nap(seconds):
    print("napping")
    time.sleep(seconds)
    return seconds


# %% interrupt
nap.remote(9999)

# %% interrupt
kept.wait(follow=True)

# %%
assert nap.remote(0) == 0
assert [it.status().state for it in gpumart.jobs()] == ["running"] * 3

# %% restart
import gpumart

for job in gpumart.jobs():
    if job.name != "kept":
        assert job.wait(check=False).state == "cancelled"
try:
    gpumart.run(image="any", gpu="B200", no_upload=True)
except gpumart.NoMatch:
    print(gpumart.job("kept").cancel().state)
