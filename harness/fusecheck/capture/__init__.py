"""From torch's hooks to a Plan's ranks. Only `recorder` and what it needs import Inductor."""
