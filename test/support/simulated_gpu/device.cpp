// A CUDA device for a CPU build of torch. Its memory is the host's, and its kernels are the CPU's,
// behind the checks that a real GPU makes. `__init__.py` lists them.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <random>
#include <set>

struct _object;
_object* THPGenerator_Wrap(const at::Generator&);

namespace {

using at::Tensor;
using c10::Device;
using c10::DispatchKey;
using c10::Stream;
using Names = std::set<std::string>;

const Device GPU(c10::kCUDA, 0);

void check_ordinal(Device device) {
  TORCH_CHECK(device.index() <= 0, "CUDA error: invalid device ordinal");
}

// Waits for the host.

void (*on_wait)(const char*) = nullptr;
std::vector<std::pair<Tensor, Tensor>> unfinished_copies;  // Their targets and values.

void wait_for_device(const std::string& reason) {
  for (auto& [target, values] : std::exchange(unfinished_copies, {})) target.copy_(values);
  if (on_wait) on_wait(reason.c_str());
}

// Memory.

std::atomic<int64_t> allocated{0}, peak{0}, capacity{int64_t{16} << 30};

struct Block {
  c10::Storage memory;
  ~Block() { allocated -= memory.nbytes(); }
};

void check_room(int64_t bytes) {
  TORCH_CHECK_WITH(OutOfMemoryError, allocated + bytes <= capacity,
                   "CUDA out of memory. Tried to allocate ", bytes, " bytes.");
}

c10::DataPtr move_to_device(c10::Storage memory) {
  check_room(memory.nbytes());
  peak = std::max<int64_t>(peak, allocated += memory.nbytes());
  auto release = [](void* block) { delete static_cast<Block*>(block); };
  return {memory.mutable_data(), new Block{memory}, release, GPU};
}

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    check_room(bytes);
    return move_to_device(c10::Storage({}, bytes, c10::GetCPUAllocator()));
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
} allocator;

// Random numbers. As with CUDA's Philox, the state is a seed and an offset, and each operation
// starts afresh from them. So two draws do not give the numbers of one draw of their joint size.

struct Generator : c10::GeneratorImpl {
  uint64_t state[2] = {c10::default_rng_seed_val, 0};

  Generator() : GeneratorImpl(GPU, c10::DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { state[0] = seed, state[1] = 0; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  uint64_t current_seed() const override { return state[0]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state[0];
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    std::memcpy(state, bytes.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = c10::make_intrusive<c10::TensorImpl>(
        c10::Storage({}, sizeof state, c10::GetCPUAllocator(), true),
        c10::DispatchKeySet(DispatchKey::CPU), caffe2::TypeMeta::Make<uint8_t>());
    bytes->set_sizes_contiguous({sizeof state});
    std::memcpy(bytes->mutable_data(), state, sizeof state);
    return bytes;
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator;
    std::memcpy(copy->state, state, sizeof state);
    return copy;
  }
  uint64_t take_seed() {
    uint64_t mixed = state[0] * 0x9e3779b97f4a7c15 + (state[1] += 4);
    for (int round = 0; round < 2; round++) mixed = (mixed ^ mixed >> 31) * 0xbf58476d1ce4e5b9;
    return mixed >> 32;
  }
};

const at::Generator& default_generator() {
  static auto* generator = new at::Generator(at::make_generator<Generator>());
  return *generator;
}

// Some CPU kernels take no generator, so the CPU's own stands in for the device's for a moment.
struct BorrowedCpuGenerator {
  at::Generator cpu = at::detail::getDefaultCPUGenerator();
  c10::intrusive_ptr<c10::TensorImpl> saved = cpu.unsafeGetGeneratorImpl()->get_state();

  explicit BorrowedCpuGenerator(const at::Generator& device) {
    cpu.set_current_seed(device.get<Generator>()->take_seed());
  }
  ~BorrowedCpuGenerator() { cpu.unsafeGetGeneratorImpl()->set_state(*saved); }
};

// The device, with one stream.

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  Device exchangeDevice(Device device) const override { return check_ordinal(device), GPU; }
  Device getDevice() const override { return GPU; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, GPU); }
  Stream getDefaultStream(Device) const override { return getStream(GPU); }
  Stream getNewStream(Device, int) const override { return getStream(GPU); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(GPU); }
  void record(void**, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { wait_for_device("synchronize"); }
  void synchronizeStream(const Stream&) const override { wait_for_device("synchronize"); }
  void synchronizeDevice(c10::DeviceIndex) const override { wait_for_device("synchronize"); }
};

struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  std::string showConfig() const override { return "  - Simulated GPU\n"; }
  int getNumGPUs() const override { return 1; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return default_generator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::make_generator<Generator>();
  }
};

// Operations, by their names without a final underscore.

// These touch no data, so the CPU's kernels serve as they are.
const Names VIEWS = {"as_strided", "view",   "_reshape_alias", "view_as_real", "view_as_complex",
                     "unfold",     "resize", "set",            "is_set_to"};
// The host needs a value, or the size of the result.
const Names WAITING = {"_local_scalar_dense", "equal",   "nonzero",  "masked_select",
                       "bincount",            "_unique", "_unique2", "unique_dim",
                       "unique_consecutive",  "unique_dim_consecutive"};
// Elementwise operations take a CPU tensor of no dimensions as a number, but these do not.
const Names WITHOUT_CPU_SCALARS = {"clamp",      "addcdiv",   "index_select", "gather", "scatter",
                                   "scatter_add", "index_add", "index_copy",   "take"};
const Names ONLY_FLOATS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"};
// These sum with atomics, unless deterministic algorithms are on.
const Names UNORDERED = {"index_add", "scatter_add", "scatter_reduce", "cumsum",
                         "convolution_backward"};
// These have no deterministic kernel.
const Names NEVER_ORDERED = {"_adaptive_avg_pool2d_backward", "adaptive_max_pool2d_backward",
                             "avg_pool3d_backward",           "grid_sampler_2d_backward",
                             "histc",                         "put"};

// Gives the CPU's kernel aliases of one call's tensors, and puts its results on the device.
class Aliases {
  std::vector<std::pair<c10::Storage, c10::Storage>> storages;  // The device's, and the CPU's.
  std::vector<std::pair<Tensor, Tensor>> tensors;

  static Tensor view(const Tensor& like, c10::Storage storage, DispatchKey key) {
    auto result = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(key), like.dtype());
    copy_layout(like, result);
    result.unsafeGetTensorImpl()->_set_conj(like.is_conj());
    result.unsafeGetTensorImpl()->_set_neg(like.is_neg());
    return result;
  }

  static void copy_layout(const Tensor& from, const Tensor& to) {
    to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                    from.storage_offset());
  }

  c10::Storage to_cpu(const c10::Storage& storage) {
    for (auto& [device, cpu] : storages)
      if (device.is_alias_of(storage)) return cpu;
    c10::DataPtr borrowed(const_cast<void*>(storage.data()), Device(c10::kCPU));
    c10::Storage cpu({}, storage.nbytes(), std::move(borrowed), c10::GetCPUAllocator(), true);
    return storages.emplace_back(storage, cpu).second;
  }

  c10::Storage to_device(const c10::Storage& storage) {
    for (auto& [device, cpu] : storages)
      if (cpu.is_alias_of(storage)) return device;
    return c10::Storage({}, storage.nbytes(), move_to_device(storage), &allocator, true);
  }

 public:
  Tensor to_cpu(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    for (auto& [device, cpu] : tensors)
      if (device.is_same(tensor)) return cpu;
    return tensors.emplace_back(tensor, view(tensor, to_cpu(tensor.storage()), DispatchKey::CPU))
        .second;
  }

  Tensor to_device(const Tensor& tensor) {
    for (auto& [device, cpu] : tensors)
      if (cpu.is_same(tensor)) return device;
    return view(tensor, to_device(tensor.storage()), DispatchKey::CUDA);
  }

  // A kernel may have resized its `out` arguments.
  void follow_resizes() {
    for (auto& [device, cpu] : storages)
      if (device.data() != cpu.data()) {
        device.set_data_ptr_noswap(move_to_device(cpu));
        device.set_nbytes(cpu.nbytes());
      }
    for (auto& [device, cpu] : tensors)
      if (device.sizes() != cpu.sizes() || device.strides() != cpu.strides())
        copy_layout(cpu, device);
  }
};

void map_tensors(c10::IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = function(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) {
      c10::IValue item = list.get(i);
      map_tensors(item, function);
      list.set(i, item);
    }
    value = list;
  }
}

// An asynchronous copy to the host leaves garbage in its target until the next wait.
void copy(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  bool is_asynchronous = torch::jit::pop(*stack).toBool();
  Tensor source = torch::jit::pop(*stack).toTensor(), target = stack->back().toTensor();
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (target.is_meta() || target.numel() == 0) return;
  Aliases aliases;
  if (is_asynchronous && target.is_cpu()) {
    unfinished_copies.emplace_back(target.tensor_data(), aliases.to_cpu(source).clone());
    target.fill_(99);
    return;
  }
  if (!is_asynchronous && target.device() != source.device())
    wait_for_device(target.is_cpu() ? "copy to the host" : "copy to the device");
  aliases.to_cpu(target).copy_(aliases.to_cpu(source));
}

// Check the indices of `x[indices]` or `x[indices] = values`, and count the waits that they cause.
void check_indices(c10::ArrayRef<c10::IValue> arguments) {
  bool fills = arguments.size() > 3 && arguments[2].toTensor().is_cpu();
  for (const c10::IValue& item : arguments[1].toListRef()) {
    if (!item.isTensor() || !item.toTensor().defined()) continue;
    const Tensor& index = item.toTensor();
    TORCH_CHECK(index.is_cpu() || arguments[0].toTensor().is_cuda(),
                "indices should be either on cpu or on the same device as the indexed tensor");
    if (index.is_cpu())
      wait_for_device("copy to the device");
    else if (index.scalar_type() != at::kBool ? fills : !fills)  // A number fills a mask at once.
      wait_for_device(fills ? "copy to the device" : "nonzero");
  }
}

// After a kernel has failed an assertion, CUDA refuses all further work in the process.
bool has_asserted = false;
const char* ASSERTED = "CUDA error: device-side assert triggered";

bool would_assert(const std::string& name, const std::string& message) {
  if (name == "_assert_async" || name == "multinomial" || name == "masked_scatter") return true;
  return message.find("is out of bounds") != std::string::npos ||
         message.find("index out of range") != std::string::npos;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  std::string name = schema.name().substr(std::strlen("aten::"));
  if (name.back() == '_') name.pop_back();
  if (VIEWS.count(name)) return op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);

  TORCH_CHECK(!has_asserted, ASSERTED);
  size_t count = schema.arguments().size(), start = stack->size() - count;
  bool is_indexing = name == "index" || name == "_index_put_impl", has_device = false;
  if (is_indexing) check_indices(torch::jit::last(*stack, count));
  if (WAITING.count(name)) wait_for_device(name == "_local_scalar_dense" ? "item" : name);
  if (NEVER_ORDERED.count(name)) at::Context::alertNotDeterministic(name + "_cuda");

  Aliases aliases;
  at::Generator generator = default_generator();
  for (size_t i = 0; i < count; i++) {
    const c10::Argument& argument = schema.arguments()[i];
    c10::IValue& value = (*stack)[start + i];
    if (value.isDevice()) {
      check_ordinal(value.toDevice());
      has_device = true;
      value = Device(c10::kCPU);
    } else if (value.isGenerator()) {
      generator = value.toGenerator();
      TORCH_CHECK(generator.device().is_cuda(),
                  "Expected a 'cuda' device type for generator but found 'cpu'");
      value = c10::IValue();
    }
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    bool may_be_number = value.isTensor() && !is_written && !WITHOUT_CPU_SCALARS.count(name);
    map_tensors(value, [&](const Tensor& tensor) {
      has_device |= tensor.is_cuda();
      bool may_be_on_cpu = (may_be_number && tensor.dim() == 0) || (is_indexing && i == 1);
      TORCH_CHECK(tensor.is_cuda() || may_be_on_cpu,
                  "Expected all tensors to be on the same device, but found at least two devices, "
                  "cuda:0 and cpu! (argument ", argument.name(), " of ", schema.name(), ")");
      TORCH_CHECK(tensor.is_floating_point() || !ONLY_FLOATS.count(name), "\"", name,
                  "_cuda\" not implemented for '", tensor.scalar_type(), "'");
      return aliases.to_cpu(tensor);
    });
  }
  TORCH_CHECK(has_device, "Expected a 'cpu' device type for generator but found 'cuda'");

  try {
    std::optional<BorrowedCpuGenerator> borrowed;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) borrowed.emplace(generator);
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
  } catch (const c10::Error& error) {
    TORCH_CHECK_WITH(OutOfMemoryError, !std::strstr(error.what(), "DefaultCPUAllocator"),
                     "CUDA out of memory.");
    has_asserted = would_assert(name, error.msg());
    TORCH_CHECK(!has_asserted, ASSERTED);
    throw;
  }

  aliases.follow_resizes();
  bool is_unordered = (UNORDERED.count(name) || NEVER_ORDERED.count(name)) &&
                      !at::globalContext().deterministicAlgorithms();
  for (size_t i = start; i < stack->size(); i++)
    map_tensors((*stack)[i], [&](const Tensor& result) {
      if (is_unordered && result.is_floating_point())
        result.mul_(1 + std::random_device()() % 4 * 0x1p-23);
      return aliases.to_device(result);
    });
}

}  // namespace

extern "C" {

void register_device() {
  c10::SetAllocator(c10::kCUDA, &allocator);
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  at::CUDAHooksRegistry()->Register("CUDAHooks", [](at::CUDAHooksArgs arguments) {
    return std::unique_ptr<at::CUDAHooksInterface>(new Hooks(arguments));
  });
}

void register_kernels() {
  // The CPU chooses among its convolutions by the tensors' device, so it has to do that too.
  const Names convolutions = {"aten::convolution", "aten::convolution_backward"};
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, 0);
  library->impl("copy_", torch::CppFunction::makeFromBoxedFunction<copy>());
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || name.getNamespace() != "aten") continue;
    bool is_convolution = convolutions.count(name.name) && name.overload_name.empty();
    if (is_convolution || op->hasKernelForDispatchKey(DispatchKey::CPU))
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  }
}

_object* wrap_default_generator() { return THPGenerator_Wrap(default_generator()); }
void synchronize() { wait_for_device("synchronize"); }
void watch_waits(void (*callback)(const char*)) { on_wait = callback; }
int64_t get_allocated() { return allocated; }
int64_t get_peak() { return peak; }
void reset_peak() { peak = allocated.load(); }
int64_t get_capacity() { return capacity; }
void set_capacity(int64_t bytes) { capacity = bytes; }
}
