"""The base of every config. A field gives the flag, the Python argument and the help text."""

import inspect
import os
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, suggest
from pulmo_ray.base.names import require_utf8
from pulmo_ray.base.plug_ins import name_of


def _as_text(value: Any) -> Any:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(text, str):
        require_utf8([text])
    return text


def _absolute(path: str) -> str:
    require_utf8([path := storage.absolute(path)])
    return path


def _as_list(value: Any) -> Any:
    if isinstance(value, str | os.PathLike | int | float) or callable(value):
        return [value]
    code = set(filter(callable, value)) if isinstance(value, list | tuple) else set()
    if len(set(map(name_of, code))) < len(code):
        raise ValueError("two of these have one name. Give each a class or function of its own")
    return value


Text = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]
Location = Annotated[Text, AfterValidator(_absolute)]
# The name of an encoder or aggregator. From Python, it may be the code itself.
ModelName = Annotated[Text, BeforeValidator(name_of)]
OneOrMore = BeforeValidator(_as_list)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def overwritten(values: dict[str, Any], results: list[str]) -> tuple[str, str] | None:
    """The first option, with its value, that names a file among `results`."""
    written = set(map(storage.identity, results))
    paths = ((name, path) for name, value in values.items() for path in (value if isinstance(value, list) else [value]))
    return next(
        ((name, path) for name, path in paths if isinstance(path, str) and storage.identity(path) in written), None
    )


class Options(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )
    positional: ClassVar[str | None] = None
    # Options of one value that may be given several times all the same.
    repeatable: ClassVar[tuple[str, ...]] = ()
    # The CSV files that the verb writes in `out`.
    tables: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def ordered_fields(cls) -> dict[str, FieldInfo]:
        """The order for help texts: the positional argument, required options, then the most specific first."""
        declared = [name for base in cls.__mro__ for name in inspect.get_annotations(base)]
        fields = cls.model_fields
        names = sorted(fields, key=lambda n: (n != cls.positional, not fields[n].is_required(), declared.index(n)))
        return {name: fields[name] for name in names if fields[name].repr}

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        """Validate `values`; the first problem becomes an InputError."""
        for name in values.keys() - cls.model_fields.keys():
            raise InputError(f"Unknown option '{name}'. {suggest(name, cls.model_fields)}")
        try:
            return cls(**values)._spare_inputs()
        except ValidationError as error:
            problem = error.errors()[0]
            text = problem["msg"].removeprefix("Value error, ")
            if not problem["loc"]:
                raise InputError(text) from None
            name = str(problem["loc"][0])
            label = name.upper() if name == cls.positional else flag(name)
            if problem["type"] == "missing":
                raise InputError(f"{label} is required: {cls.model_fields[name].description}") from None
            raise InputError(f"{label} {problem['input']}: {text}.") from None

    def _spare_inputs(self) -> Self:
        values = dict(self)
        if "/runtime_resources/working_dir_files/" in (values.get("out") or ""):
            raise InputError(
                f"{values['out']} is in the job's working folder, which is deleted when the job ends. Write to a "
                "bucket, or to an absolute path."
            )
        if found := overwritten(values, [storage.join(values["out"], f"{table}.csv") for table in self.tables]):
            raise InputError(f"{found[1]} is an input, and a result would overwrite it. Use another --out.")
        return self


class ClusterOptions(Options):
    address: str | None = Field(
        None, description="Ray cluster to run on. Default: RAY_ADDRESS, or else a private Ray on this machine."
    )


class CacheOptions(Options):
    cache_gb: float = Field(
        20, gt=0, description="Cap on each node's disk cache, in GB. Unless given, bags may take half the free disk."
    )


class DeviceOptions(Options):
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="Where models run. auto takes GPUs if there are any; cuda waits for a cluster to add one."
    )


class TrustOptions(Options):
    trust_remote_code: bool = Field(False, description="Let conch-1.5, titan and prism run their code from the hub.")


class SeedOptions(Options):
    seed: int = Field(0, ge=0, lt=2**32, description="Decides every random draw.")


class PatientOptions(Options):
    patient_col: str | None = Field(None, description="Column of patient ids. Default: patient_id, or a name like it.")


class IdOptions(PatientOptions):
    slide_col: str | None = Field(None, description="Column of slide ids. Default: slide_id, or a name like it.")


class DoctorConfig(ClusterOptions, DeviceOptions):
    run: bool = Field(False, description="Also read, encode and train a little on each kind of node, and show rates.")
    offline: bool = Field(False, description="Do not ask the hub which weights can be downloaded.")


class LogOptions(Options):
    """The options that every verb has besides its own."""

    verbose: bool = Field(False, description="Also show the log, with the whole cause of any failure.")
