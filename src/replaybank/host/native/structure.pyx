"""Taking a tree apart and putting it together, for the usual containers without a call into optree."""

cimport cython
from cpython.object cimport Py_TYPE
from cpython.ref cimport Py_INCREF, Py_XINCREF, PyObject
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE, PyTuple_New, PyTuple_SET_ITEM

import sys

import optree

from replaybank.core import records


cdef enum:
    LEAF
    NONE
    TUPLE
    NAMED_TUPLE
    LIST
    DICT
    RECORD
    OTHER

cdef object MISSING = object()
cdef object new_object = object.__new__
cdef dict modules = sys.modules
cdef list unregistered = records.unregistered


@cython.final
cdef class Structure:
    """One node of an optree `PyTreeSpec`, with those below it. Leaves are numbered from `first_leaf`."""

    def __init__(self, spec, Py_ssize_t first_leaf=0):
        self.leaf_number, self.container_type = first_leaf, spec.type
        children = []
        for child in spec.children():
            children.append(Structure(child, first_leaf))
            first_leaf += child.num_leaves
        self.children = tuple(children)
        if spec.is_leaf():
            self.kind = LEAF
            return
        self.level = spec.one_level()
        if spec.type is dict:
            # optree numbers a dict's leaves by sorted key, but gives the keys back in the user's order.
            numbers = self.level.unflatten(range(len(children)))
            self.kind, self.keys = DICT, tuple(numbers)
            self.children = tuple([children[number] for number in numbers.values()])
        elif issubclass(spec.type, records.Record):
            self.kind, self.keys = RECORD, tuple(spec.entries())
        elif optree.is_namedtuple_class(spec.type):
            self.kind = NAMED_TUPLE
        else:
            self.kind = {type(None): NONE, tuple: TUPLE, list: LIST}.get(spec.type, OTHER)

    cdef int split(self, object tree, PyObject** leaves) except -1:
        """Put a new reference to each leaf in its place in `leaves`, which come as NULL.

        Return 0, with only some leaves in place, unless the tree's containers are just those of the structure.
        """
        cdef Py_ssize_t i, count = PyTuple_GET_SIZE(self.children)
        cdef PyObject* child
        if self.kind == LEAF:
            Py_INCREF(tree)
            leaves[self.leaf_number] = <PyObject*>tree
            return 1
        if <PyObject*>Py_TYPE(tree) != <PyObject*>self.container_type or self.kind >= RECORD:
            return 0
        if self.kind == NONE:
            return 1
        if self.kind == LIST or self.kind == DICT:
            tree = tuple(tree) if self.kind == LIST else self.values_of(tree)
        if tree is None or PyTuple_GET_SIZE(tree) != count:
            return 0
        for i in range(count):
            child = PyTuple_GET_ITEM(self.children, i)
            if (<Structure>child).kind == LEAF:
                Py_XINCREF(PyTuple_GET_ITEM(tree, i))
                leaves[(<Structure>child).leaf_number] = PyTuple_GET_ITEM(tree, i)
            elif not (<Structure>child).split(<object>PyTuple_GET_ITEM(tree, i), leaves):
                return 0
        return 1

    cdef tuple values_of(self, dict tree):
        """Return a dict's values in the order of `keys`, or None if it has other keys."""
        cdef Py_ssize_t i
        values = PyTuple_New(len(self.keys))
        for i in range(len(self.keys)):
            value = tree.get(self.keys[i], MISSING)
            if value is MISSING:
                return None
            Py_INCREF(value)
            PyTuple_SET_ITEM(values, i, value)
        return values if len(tree) == len(values) else None

    cdef object join(self, list leaves):
        cdef Py_ssize_t i, count = len(self.children)
        if self.kind == LEAF:
            return leaves[self.leaf_number]
        if self.kind == NONE:
            return None
        if self.kind == DICT:
            return {self.keys[i]: (<Structure>self.children[i]).join(leaves) for i in range(count)}
        if self.kind == RECORD:
            # What the dataclass's constructor does, without running its Python code.
            record = new_object(self.container_type)
            for i in range(count):
                setattr(record, self.keys[i], (<Structure>self.children[i]).join(leaves))
            for framework in unregistered:
                if framework in modules:
                    records.register_with_frameworks()
                    break
            return record
        values = PyTuple_New(count)
        for i in range(count):
            value = (<Structure>self.children[i]).join(leaves)
            Py_INCREF(value)
            PyTuple_SET_ITEM(values, i, value)
        if self.kind == TUPLE:
            return values
        return self.container_type(*values) if self.kind == NAMED_TUPLE else self.level.unflatten(values)
