# The public API. `__all__` is made from this list.

from .api.callback import KprobeCallback as KprobeCallback
from .api.editing import edit as edit
from .api.evaluation import evaluate as evaluate
from .api.runs import compare as compare
from .api.runs import report as report
from .common import KprobeError as KprobeError
from .data.inputs import Inputs as Inputs
from .editors.base import Edit as Edit
from .editors.base import Editor as Editor
from .harness.loading import load_model as load_model
from .harness.registration import register as register
from .harness.task import ProbeTask as ProbeTask
from .models.base import Model as Model
from .models.edited import EditedModel as EditedModel
from .models.queries import Gap as Gap
from .models.queries import Sentence as Sentence
from .options import Options as Options
from .probes.base import Fit as Fit
from .probes.base import Item as Item
from .probes.base import Probe as Probe
from .results.result import Result as Result
from .results.result import Results as Results
from .stats.metrics import Metric as Metric
from .stats.metrics import Outcome as Outcome
