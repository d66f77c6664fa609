import shutil

import pytest
from runs.sample import LONG_SPEC, SPEC, make_table, write_project

import taskgraph


@pytest.fixture(scope="session")
def table():
    return make_table()


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, table):
    """A run of the sample, whose spec, table and dictionary are deleted and whose directory has moved."""
    project = tmp_path_factory.mktemp("project")
    destination = tmp_path_factory.mktemp("elsewhere")
    taskgraph.load(write_project(project, SPEC, table)).run(out=project / "run", jobs=1, quiet=True)
    shutil.move(project / "run", destination / "run")
    shutil.rmtree(project)
    return taskgraph.open_run(destination / "run")


@pytest.fixture(scope="session")
def long_spec(tmp_path_factory, table):
    return write_project(tmp_path_factory.mktemp("long"), LONG_SPEC, table)


@pytest.fixture(scope="session")
def uninterrupted_run(long_spec):
    """The directory of a complete run of `long_spec`."""
    return taskgraph.load(long_spec).run(out=long_spec.parent / "uninterrupted", jobs=2, quiet=True).folder
