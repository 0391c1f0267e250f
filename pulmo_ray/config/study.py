"""Options of the verbs that run a study file."""

from pydantic import Field

from pulmo_ray.config.options import ClusterOptions, Location, Options, TrustOptions


class RunConfig(ClusterOptions, TrustOptions):
    positional = "study"
    study: Location = Field(description="The study's YAML file.")
    out: Location | None = Field(None, description="Folder for everything. Default: the file's own `out`.")
    dry_run: bool = Field(
        False, description="Check the file, say what would run and what that takes, and write nothing."
    )


class ExternalOptions(Options):
    """The keys of an external cohort that no command has as a flag."""

    ids_coincide: bool = Field(False, description="Patients with the development cohort's ids are other people.")


class DemoConfig(Options):
    out: Location = Field("pulmo-demo", validate_default=True, description="Folder for the cohort and the results.")
