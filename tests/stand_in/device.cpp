// Host memory that torch takes for an accelerator. Each operator runs the CPU's kernel on that
// memory. Mixing devices fails as it does on CUDA, and launches and waits are counted.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>
#include <unistd.h>

#include <set>

extern "C" {
std::atomic<long> launches{0}, waits{0};
std::atomic<bool> is_blocked{false};  // By a collective that cannot end.
}

namespace {
using at::Tensor;
using c10::Device, c10::DeviceIndex, c10::IValue, c10::Stream;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex kDevices = 4;
const c10::DispatchKeySet kOnCpu(c10::DispatchKey::CPU), kOnDevice(c10::DispatchKey::PrivateUse1);
thread_local DeviceIndex current = 0;
thread_local c10::StreamId streams[kDevices] = {};
auto& generator = *new IValue;

void wait_for_device() {
  waits++;
  while (is_blocked) usleep(1000);
}

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t n) override {
    void* start = n ? aligned_alloc(64, (n + 63) / 64 * 64) : nullptr;
    return {start, start, &free, Device(kType, current)};
  }
  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
} memory;
REGISTER_ALLOCATOR(kType, &memory)

std::mutex pinning;
auto& pinned = *new std::set<const void*>;
struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t n) override {
    std::lock_guard lock(pinning);
    void* start = malloc(n + 1);
    pinned.insert(start);
    return {start, start, &release, Device(at::kCPU)};
  }
  static void release(void* start) {
    std::lock_guard lock(pinning);
    pinned.erase(start);
    free(start);
  }
  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
} pinned_memory;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* start) const override {
    std::lock_guard lock(pinning);
    return pinned.count(start);
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t n) const override {
    c10::DeviceGuard guard(storage.device());
    auto resized = memory.allocate(n);
    memcpy(resized.get(), storage.data(), std::min(n, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(resized));
    storage.set_nbytes(n);
  }
};
Hooks* const hooks = new Hooks;
const bool is_hooked = (at::RegisterPrivateUse1HooksInterface(hooks), true);

struct Event {
  long launches;
  bool is_behind_a_block;
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static Stream stream(Device d, c10::StreamId id) {
    return Stream(Stream::UNSAFE, Device(kType, d.has_index() ? d.index() : current), id);
  }
  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kType, current}; }
  void setDevice(Device d) const override { uncheckedSetDevice(d); }
  void uncheckedSetDevice(Device d) const noexcept override { if (d.has_index()) current = d.index(); }
  Device exchangeDevice(Device d) const override { auto old = getDevice(); setDevice(d); return old; }
  Stream getStream(Device d) const override { return stream(d, streams[stream(d, 0).device_index()]); }
  Stream getDefaultStream(Device d) const override { return stream(d, 0); }
  Stream getNewStream(Device d, int) const override { static std::atomic<int> n; return stream(d, ++n); }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getNewStream(d, 0); }
  Stream exchangeStream(Stream s) const override {
    return stream(s.device(), std::exchange(streams[s.device_index()], s.id()));
  }
  bool queryStream(const Stream&) const override { return !is_blocked; }
  void synchronizeStream(const Stream&) const override { wait_for_device(); }
  void synchronizeDevice(DeviceIndex) const override { wait_for_device(); }
  void record(void** event, const Stream&, DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Event*>(std::exchange(*event, new Event{launches, is_blocked}));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void* event) const override {
    return !(event && is_blocked && static_cast<Event*>(event)->is_behind_a_block);
  }
  // With later work queued behind the event, the device does not run dry.
  void synchronizeEvent(void* event) const override {
    if (!queryEvent(event) || (event && static_cast<Event*>(event)->launches == launches)) wait_for_device();
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &memory, kOnDevice, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &memory, kOnDevice, c10::dtype_or_default(dtype));
}

// The same memory, as a tensor on the CPU.
Tensor on_host(const Tensor& t) {
  if (!t.defined() || t.is_cpu()) return t;
  auto options = t.options().device(at::kCPU);
  if (!t.numel()) return at::detail::empty_strided_cpu(t.sizes(), t.strides(), options);
  auto alias = at::from_blob(t.data_ptr(), t.sizes(), t.strides(), [storage = t.storage()](void*) {}, options);
  alias._set_conj(t.is_conj());
  alias._set_neg(t.is_neg());
  return alias;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  const Tensor& host = from.is_cpu() ? from : to;
  bool is_queued = !host.is_cpu() || (non_blocking && hooks->isPinnedPtr(host.storage().data()));
  if (to.numel()) is_queued ? void(launches++) : wait_for_device();
  on_host(to).copy_(on_host(from));
  return to;
}

template <class Function>
IValue map_tensors(const IValue& value, Function function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, function));
  return mapped;
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const std::string& name = schema.name();
  const auto& returns = schema.returns();
  bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  if (is_view || name == "aten::resize_" || name == "aten::set_" || name == "aten::is_set_to") {
    c10::DeviceGuard guard((stack->end() - schema.arguments().size())->toTensor().device());
    return op.redispatchBoxed(kOnCpu, stack);
  }

  std::optional<Device> device;
  std::vector<std::pair<Tensor, Tensor>> written;
  bool is_indexing = name == "aten::index" || name == "aten::_index_put_impl_";
  bool must_wait = op.hasTag(at::Tag::data_dependent_output) || name == "aten::nonzero" ||
                   (op.hasTag(at::Tag::dynamic_output_shape) && !is_indexing);
  auto value = stack->end() - schema.arguments().size();
  for (const auto& argument : schema.arguments()) {
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    bool is_index = is_indexing && argument.name() == "indices";
    *value = map_tensors(*value, [&](const Tensor& t) {
      if (!t.is_cpu() && !device) device = t.device();
      bool fits = t.is_cpu() ? is_index || (!t.dim() && !is_written) : t.device() == device;
      TORCH_CHECK(fits, "Expected all tensors to be on the same device, but ", name, " got `",
                  argument.name(), "` on ", t.device());
      must_wait |= is_index && (t.is_cpu() || t.scalar_type() == at::kBool);
      Tensor alias = on_host(t);
      if (is_written) written.emplace_back(t, alias);
      return alias;
    });
    if (value->isDevice()) device = std::exchange(*value, Device(at::kCPU)).toDevice();
    if (argument.name() == "generator" && value->isNone()) *value = generator;
    value++;
  }
  launches += name != "aten::_local_scalar_dense";
  if (must_wait) wait_for_device();
  op.redispatchBoxed(kOnCpu, stack);

  c10::OptionalDeviceGuard guard(device);
  for (auto& [t, alias] : written) {
    if (t.sizes() != alias.sizes()) on_host(t.resize_(alias.sizes())).copy_(alias);
  }
  for (value = stack->end() - returns.size(); value != stack->end(); value++) {
    *value = map_tensors(*value, [&](const Tensor& result) {
      for (auto& [t, alias] : written) if (alias.is_same(result)) return t;
      Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
      Tensor t = empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, {}, {});
      on_host(t).copy_(dense);
      return t;
    });
  }
}

auto fallback() { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); }
}  // namespace

// Run this operator as one launch, where torch would compose it of others.
extern "C" void claim(const char* name) {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, 0);
  library->impl(name, fallback());
}

TORCH_LIBRARY(stand_in, m) {
  m.def("on_host", on_host);
  m.def("draw_from", [](at::Generator given) { generator = given; });
}
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("record_stream", [](Tensor&, Stream) {});
}
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(fallback()); }
TORCH_LIBRARY_IMPL(aten, Conjugate, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
