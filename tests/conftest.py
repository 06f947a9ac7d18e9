import os

from tensmith.measure.engines import NO_TELEMETRY

os.environ.update(NO_TELEMETRY)
