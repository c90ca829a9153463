"""Keys for what else is made of an export."""

from robomill.config.base import section


@section
class ExportConfig:
    pass
