import os

from hypothesis import HealthCheck, settings

# Seeded by default. NNCOMP_EXAMPLES=1000 searches further, with new examples each time.
examples = os.environ.get("NNCOMP_EXAMPLES")
settings.register_profile(
    "nncomp",
    max_examples=int(examples or 20),
    derandomize=not examples,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("nncomp")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
