"""What a repair found, changed and assumed."""

from dataclasses import dataclass, field


@dataclass
class Report:
    found: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)

    def notes(self) -> list[str]:
        return [*self.found, *self.changed, *(f"Assumed: {text}" for text in self.assumed)]
