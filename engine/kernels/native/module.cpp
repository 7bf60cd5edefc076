// The Python module. It runs programs: byte strings of kernel calls, each an operation's number,
// the size of its arguments, and the arguments. A whole forward pass is one call without the GIL.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <exception>
#include <mutex>
#include <string>

#include "operations.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace warmturn {
namespace {

std::mutex running;  // kernels share the thread pool and their scratch memory

// Fastest first.
std::vector<const InstructionSet*> usable_sets() {
  std::vector<const InstructionSet*> sets;
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw")) sets.push_back(&avx512::kernels);
    sets.push_back(&avx2::kernels);
  }
#endif
  sets.push_back(&portable::kernels);
  return sets;
}

const std::vector<const InstructionSet*>& sets() {
  static const auto usable = usable_sets();
  return usable;
}

// The optional instructions that this processor has, by Linux's names, and "amd" if it is AMD's.
std::vector<const char*> usable_features() {
  std::vector<const char*> names;
#if defined(__x86_64__)
  unsigned eax = 0, ebx, ecx = 0, edx;
  if (__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && ecx >> 11 & 1) names.push_back("avx512_vnni");
  if (eax >= 1 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx)) {
    if (eax >> 4 & 1) names.push_back("avx_vnni");
    if (eax >> 5 & 1) names.push_back("avx512_bf16");
  }
  if (__builtin_cpu_is("amd")) names.push_back("amd");
#endif
  return names;
}

// Runs `action` alone and without the GIL. It returns an error message, or an empty one.
template <class Action>
PyObject* exclusively(Action action) {
  std::string error;
  Py_BEGIN_ALLOW_THREADS;
  try {
    std::lock_guard<std::mutex> lock(running);
    error = action();
  } catch (const std::exception& exception) {
    error = exception.what();
  }
  Py_END_ALLOW_THREADS;
  if (error.empty()) Py_RETURN_NONE;
  PyErr_SetString(PyExc_RuntimeError, error.c_str());
  return nullptr;
}

std::string run_program(const InstructionSet& set, const char* call, const char* end) {
  Awake awake;
  while (call < end) {
    uint64_t header[2];  // operation, argument bytes
    if (size_t(end - call) < sizeof header) return "the program is cut short";
    std::memcpy(header, call, sizeof header);
    call += sizeof header;
    if (header[0] >= kOperations) return "unknown operation";
    const Operation& operation = set.operations[header[0]];
    if (header[1] != operation.argument_bytes || header[1] > size_t(end - call)) {
      return std::string("wrong arguments for ") + operation.name + ": rebuild the extension";
    }
    operation.run(call);
    call += header[1];
  }
  return "";
}

PyObject* run(PyObject*, PyObject* arguments) {
  const char *name, *program;
  Py_ssize_t size;
  if (!PyArg_ParseTuple(arguments, "sy#", &name, &program, &size)) return nullptr;
  for (const InstructionSet* set : sets()) {
    if (std::strcmp(set->name, name) == 0) {
      return exclusively([&] { return run_program(*set, program, program + size); });
    }
  }
  return PyErr_Format(PyExc_ValueError, "this processor cannot run %s", name);
}

PyObject* threads(PyObject*, PyObject* arguments) {
  int count;
  if (!PyArg_ParseTuple(arguments, "i", &count)) return nullptr;
  return exclusively([&] { return set_threads(count), ""; });
}

PyObject* share(PyObject*, PyObject* arguments) {
  int file, slot, cores;
  if (!PyArg_ParseTuple(arguments, "iii", &file, &slot, &cores)) return nullptr;
  return exclusively([&] {
    if (slot < 0 || slot >= Cores::kSlots) return "the table of cores has no such slot";
    return share_cores(file, slot, cores), "";
  });
}

PyObject* running_now(PyObject*, PyObject*) { return PyLong_FromLong(running_threads()); }

template <class Item>
PyObject* list_of(size_t count, Item item) {
  PyObject* list = PyList_New(count);
  for (size_t index = 0; list && index < count; ++index) {
    PyObject* value = item(index);
    if (!value || PyList_SetItem(list, index, value) < 0) Py_CLEAR(list);
  }
  return list;
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  return list_of(sets().size(), [](size_t index) {
    return Py_BuildValue("si", sets()[index]->name, sets()[index]->lanes);
  });
}

PyObject* features(PyObject*, PyObject*) {
  const auto names = usable_features();
  return list_of(names.size(), [&](size_t index) { return PyUnicode_FromString(names[index]); });
}

PyObject* operations(PyObject*, PyObject*) {
  return list_of(kOperations, [](size_t index) {
    return PyUnicode_FromString(portable::kernels.operations[index].name);
  });
}

PyMethodDef methods[] = {
    {"run", run, METH_VARARGS, nullptr},
    {"set_threads", threads, METH_VARARGS, nullptr},
    {"share_cores", share, METH_VARARGS, nullptr},
    {"running_threads", running_now, METH_NOARGS, nullptr},
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"features", features, METH_NOARGS, nullptr},
    {"operations", operations, METH_NOARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods};

}  // namespace
}  // namespace warmturn

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&warmturn::module); }
