// A torch device whose memory is the host's and whose operators are the CPU's. `device.py` builds it.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>

namespace {

using at::Tensor;
using c10::IntArrayRef;
using std::optional;

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// As on Apple's GPUs: data_ptr() is a small handle and not the memory itself, and float64 is refused.
bool like_mps = false, refuses_float64 = false;

// ---- Waiting for the device

void (*on_wait)() = nullptr;
thread_local int operators_running = 0;  // their own copies to and from the CPU are no waits

// Host memory that a non-blocking copy may still be reading, until the host next waits.
std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> being_read;
std::mutex being_read_lock;
long freed_too_early = 0;

void wait_for_device() {
  if (operators_running) return;
  {
    std::lock_guard guard(being_read_lock);
    freed_too_early += std::ranges::count_if(being_read, [](auto& each) { return each.expired(); });
    being_read.clear();
  }
  if (on_wait) on_wait();
}

// ---- Memory

struct Handle {
  void* memory;
  char padding[376];  // so that handles lie closer together than tensors are long
};

void* memory_of(void* pointer) { return like_mps && pointer ? static_cast<Handle*>(pointer)->memory : pointer; }

struct Allocator : at::Allocator {
  at::DataPtr allocate(size_t bytes) override {
    void* pointer = bytes ? aligned_alloc(512, (bytes + 511) / 512 * 512) : nullptr;
    if (like_mps && pointer) pointer = new Handle{pointer};
    return {pointer, pointer, &release, kDevice};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    memcpy(memory_of(to), memory_of(const_cast<void*>(from)), bytes);
  }
  static void release(void* pointer) {
    free(memory_of(pointer));
    if (like_mps) delete static_cast<Handle*>(pointer);
  }
} allocator;

// The same memory, as a tensor of the CPU's.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto start = static_cast<char*>(memory_of(const_cast<void*>(tensor.storage().data())));
  return at::from_blob(start + tensor.storage_offset() * tensor.itemsize(), tensor.sizes(), tensor.strides(),
                       tensor.options().device(at::kCPU));
}

// ---- One device with one stream

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Stream getDefaultStream(c10::Device) const override { return getStream(kDevice); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(kDevice); }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override { wait_for_device(); }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
};

// ---- The operators that every device must have

c10::ScalarType checked(optional<c10::ScalarType> asked) {
  auto dtype = c10::dtype_or_default(asked);
  TORCH_CHECK_TYPE(!(refuses_float64 && dtype == at::kDouble), "Cannot convert a MPS Tensor to float64");
  return dtype;
}

Tensor empty(IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout>, optional<c10::Device>,
             optional<bool>, optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, kKeys, checked(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<c10::ScalarType> dtype,
                     optional<c10::Layout>, optional<c10::Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, checked(dtype));
}

Tensor& set_view(Tensor& tensor, at::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  strides.empty() ? impl->set_sizes_contiguous(sizes) : impl->set_sizes_and_strides(sizes, strides);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, at::Storage storage) {
  return set_view(tensor, storage, 0, {int64_t(storage.nbytes() / tensor.itemsize())}, {});
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<c10::MemoryFormat>) {
  if (tensor.sizes() == sizes) return tensor;
  auto storage = empty(sizes, tensor.scalar_type(), {}, {}, {}, {}).storage();
  return set_view(const_cast<Tensor&>(tensor), storage, 0, sizes, {});
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  if (from.is_cpu() != to.is_cpu() && !non_blocking) {
    wait_for_device();
  } else if (like_mps && from.is_cpu() && !operators_running) {
    std::lock_guard guard(being_read_lock);
    being_read.push_back(from.storage().getWeakStorageImpl());
  }
  on_host(to).copy_(on_host(from));
  return to;
}

Tensor copy_from_and_resize(const Tensor& from, const Tensor& to) {
  return copy_from(from, resize(to, from.sizes(), {}), false);
}

at::Scalar item(const Tensor& tensor) {
  wait_for_device();
  return on_host(tensor).item();
}

// So that `Module.to` keeps each parameter object, with its ties and hooks, as it does for CUDA and MPS.
bool can_swap_data(const Tensor&, const Tensor&) { return true; }

// Every other operator is the CPU's. As on CUDA, only a 0-d tensor or an index may be on the CPU.
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  if (name.find("index") == std::string::npos) {
    for (auto& each : torch::jit::last(*stack, op.schema().arguments().size())) {
      bool stray = each.isTensor() && each.toTensor().defined() && each.toTensor().is_cpu();
      TORCH_CHECK(!stray || !each.toTensor().dim(), "Expected all tensors to be on the same device in ", name);
    }
  }
  if (name == "aten::nonzero" || name == "aten::equal" || name == "aten::masked_select") wait_for_device();
  struct Running {
    Running() { operators_running++; }
    ~Running() { operators_running--; }
  } running;
  at::native::cpu_fallback(op, stack);
}

}  // namespace

REGISTER_ALLOCATOR(kType, &allocator);
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Storage_storage_offset", set_view);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("_local_scalar_dense", item);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("_has_compatible_shallow_copy_type", can_swap_data);
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", can_swap_data);  // torch 2.7 has no fallback here
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

// ---- What Python calls

extern "C" void start(bool as_mps) {
  like_mps = refuses_float64 = as_mps;
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

extern "C" void refuse_float64(bool refuse) { refuses_float64 = refuse; }

extern "C" void call_on_wait(void (*function)()) { on_wait = function; }

extern "C" long count_freed_too_early() {
  wait_for_device();
  return freed_too_early;
}
