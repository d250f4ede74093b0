"""One small reader per log format. Every module here is found by itself and defines:

PRIORITY          lower is asked first
matches(record)   whether a JSON object is in this format
read(record, name)  the episodes it holds; `name` is the file's. Raises ValueError with the cause.
"""

import importlib
import pkgutil

READERS = sorted(
    (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)),
    key=lambda reader: (reader.PRIORITY, reader.__name__),
)
