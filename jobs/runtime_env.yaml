# For `ray job submit --runtime-env`. Packages come from the image: a `pip` entry would copy its 7 GB on every node.
# Put no token or key here. Whoever can list the jobs can read this.
env_vars:
  PYTHONUNBUFFERED: "1"
  HF_HUB_DISABLE_PROGRESS_BARS: "1"
  HF_HUB_DISABLE_TELEMETRY: "1"
