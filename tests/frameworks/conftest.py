import pytest

collect_ignore = ["jobs"]  # scripts for a launcher, which import whole frameworks

pytest.register_assert_rewrite("frameworks.scenarios")
