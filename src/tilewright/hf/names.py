"""The names under which Transformers knows our attention and our experts, and those of our marks on its modules."""

NAME = "tilewright"
WITHOUT_PACKING = "tilewright_without_packing"
FOR_OFFSETS = "tilewright_as_flash"  # vision towers pass their windows as offsets only to a name with "flash" in it
TRAINER = "_tilewright_trainer"  # On a model that an enabled TRL trainer scores: why its loss is not ours, or "".
AS_ADAPTED = "_tilewright_as_adapted"  # A reference's layer has this attribute if its policy's has adapters.
