"""A recipe as a config spells it."""

import dataclasses
from collections.abc import Collection
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from nybble.framework.formats import FORMATS
from nybble.framework.recipes import RECIPES, MatmulQuantizers, Quantizer, Recipe
from nybble.train.config.suggestions import expected_one_of
from nybble.train.section import Section


def _name_in(table: Collection[str]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in table:
            raise ValueError(expected_one_of(name, table))
        return name

    return AfterValidator(check)


class _Operand(Section):
    format: Annotated[str, _name_in(FORMATS)]
    stochastic: bool = False


def _as_operand(value: object) -> object:
    return {"format": value} if isinstance(value, str) else value


_OperandOrFormat = Annotated[_Operand, BeforeValidator(_as_operand, json_schema_input_type=str | _Operand)] | None


class _Matmul(Section):
    """One of a linear layer's three matmuls. A key that is null keeps the base recipe's value."""

    rotation: int | None = None
    fresh_signs: bool | None = None

    def build(self, place: str, names: tuple[str, str], base: MatmulQuantizers | None) -> MatmulQuantizers:
        def quantizer(name: str, inherited: Quantizer | None) -> Quantizer:
            operand: _Operand | None = getattr(self, name)
            if operand is None and inherited is None:
                raise ValueError(f"{place}.{name} needs a format, or the recipe a base that has one")
            settings = ({} if inherited is None else vars(inherited)) | ({} if operand is None else dict(operand))
            return Quantizer(**settings | self.model_dump(include={"rotation", "fresh_signs"}, exclude_none=True))

        left, right = map(quantizer, names, base or (None, None))
        return left, right


class _Fprop(_Matmul):
    x: _OperandOrFormat = None
    w: _OperandOrFormat = None


class _Dgrad(_Matmul):
    dy: _OperandOrFormat = None
    w: _OperandOrFormat = None


class _Wgrad(_Matmul):
    x: _OperandOrFormat = None
    dy: _OperandOrFormat = None


class RecipeConfig(Section):
    base: Annotated[str, _name_in(RECIPES)] = "bf16"
    fprop: _Fprop = _Fprop()
    dgrad: _Dgrad = _Dgrad()
    wgrad: _Wgrad = _Wgrad()
    requantize: bool | None = None
    basis: int | None = None
    narrow_slopes: bool | None = None

    def build(self, name: str) -> Recipe:
        base = RECIPES[self.base]
        return dataclasses.replace(
            base,
            name=name,
            fprop=self.fprop.build(f"{name}.fprop", ("x", "w"), base.fprop),
            dgrad=self.dgrad.build(f"{name}.dgrad", ("dy", "w"), base.dgrad),
            wgrad=self.wgrad.build(f"{name}.wgrad", ("x", "dy"), base.wgrad),
            **self.model_dump(include={"requantize", "basis", "narrow_slopes"}, exclude_none=True),
        )
