"""A bundle as it lies on disk: manifest.json beside the code files."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from ..errors import TilepickError
from ..instance import Trait
from .code import Code

MANIFEST = "manifest.json"
VERSION = 1

FileName = Annotated[str, Field(pattern=r"^(support/)?\w[\w+.-]*$")]


class BundledProgram(BaseModel):
    file: FileName
    hash: str


class BundledInstance(BaseModel):
    id: str
    name: str
    op: str
    traits: dict[str, Trait]
    program: str
    file: FileName
    source_hash: str = ""  # 0.1.0 wrote it as the id


class Versioned(BaseModel):
    version: int


class Manifest(Versioned):
    target: str
    toolchain: str
    instances: list[BundledInstance]
    # By program id: the instances' code, their references and the profiler's own kernels.
    programs: dict[str, BundledProgram]


class DamagedBundle(TilepickError):
    """A file of this machine's copy is missing or has changed. That is the machine's trouble, and no job's."""


class Bundle:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        try:
            text = (folder / MANIFEST).read_bytes()
            if Versioned.model_validate_json(text).version > VERSION:
                raise TilepickError(f"the bundle {folder} is from a newer tilepick: upgrade, or build it again")
            self.manifest = Manifest.model_validate_json(text)
        except OSError as error:
            raise TilepickError(
                f"{folder} is not a bundle ({MANIFEST}: {error.strerror}); see tilepick build"
            ) from None
        except ValidationError as error:
            raise TilepickError(f"{folder / MANIFEST} is damaged: {error.errors()[0]['msg']}") from None

    def code(self, program_id: str) -> Code:
        entry = self.manifest.programs[program_id]
        code = Code(self.folder / entry.file, self.manifest.toolchain)
        if not code.path.is_file() or code.hash != entry.hash:
            raise DamagedBundle(f"{code.path} is missing or differs from its manifest: copy or build the bundle again")
        return code
