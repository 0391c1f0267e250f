"""The table of verbs, from which both the command and the Python functions are made."""

from dataclasses import dataclass

from pydantic.fields import FieldInfo

from pulmo_ray.config.features import ExportConfig, ImportConfig
from pulmo_ray.config.options import DoctorConfig, LogOptions, Options
from pulmo_ray.config.predict import ConvertConfig, PredictConfig
from pulmo_ray.config.pretrain import PretrainConfig
from pulmo_ray.config.slides import CheckConfig, DownloadConfig, ExtractConfig
from pulmo_ray.config.stats import AnalyseConfig, AssignConfig, CompareConfig, EvaluateConfig
from pulmo_ray.config.study import DemoConfig, RunConfig
from pulmo_ray.config.train import SweepConfig, TrainConfig
from pulmo_ray.config.viewer import ServeConfig, ViewConfig


@dataclass(frozen=True)
class Verb:
    """One command. `name` is both the Python function and its module in `pipelines`."""

    command: str
    name: str
    config: type[Options]
    help: str

    @property
    def fields(self) -> dict[str, FieldInfo]:
        return self.config.ordered_fields() | LogOptions.model_fields


VERBS = [
    Verb("demo", "demo", DemoConfig, "Generate a small cohort, and run a study on it."),
    Verb("run", "run", RunConfig, "Run a study file, from slides to a report. Finished stages are skipped."),
    Verb("check", "check", CheckConfig, "Show each slide's reader, scale, tissue and tiles before extracting."),
    Verb("pretrain", "pretrain", PretrainConfig, "Adapt a ViT encoder to your slides, with LoRA and DINO."),
    Verb("extract", "extract", ExtractConfig, "Encode the tissue of slides into a feature store."),
    Verb("import", "import_features", ImportConfig, "Bring features from other tools into a store."),
    Verb(
        "export",
        "export_features",
        ExportConfig,
        "Write a store as the files of TRIDENT or CLAM, or as one table of slides.",
    ),
    Verb("train", "train", TrainConfig, "Cross-validate a slide-level model on a feature store."),
    Verb("sweep", "sweep", SweepConfig, "Cross-validate encoders × aggregators, and choose among them honestly."),
    Verb("predict", "predict", PredictConfig, "Run frozen models on new slides, and draw where they looked."),
    Verb("convert", "convert", ConvertConfig, "Turn a released PulmoFoundation head into a model folder."),
    Verb("evaluate", "evaluate", EvaluateConfig, "Score a table of predictions, with intervals and figures."),
    Verb("compare", "compare", CompareConfig, "Test the differences between models, or between cohorts."),
    Verb("view", "view", ViewConfig, "See slides, calls and heatmaps in a browser."),
    Verb("readers assign", "readers_assign", AssignConfig, "Draw the schedule of a crossover reader study."),
    Verb("readers serve", "readers_serve", ServeConfig, "Serve the timed case form of a reader study."),
    Verb("readers analyse", "readers_analyse", AnalyseConfig, "Analyse the reads of a crossover reader study."),
    Verb("list", "list_models", Options, "List the encoders and aggregators."),
    Verb("download", "download", DownloadConfig, "Fetch and verify weights, for machines that are offline."),
    Verb("doctor", "doctor", DoctorConfig, "Report devices, readers and access to weights, or prove that they work."),
]
