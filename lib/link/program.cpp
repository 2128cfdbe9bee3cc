#include "lib/link/program.h"

#include <algorithm>
#include <utility>

#include "lib/support/error.h"

namespace kiln {
namespace {

using format::Opcode;

Opcode opcodeOf(Expr e) {
  switch (e->op) {
    case Op::Add: return Opcode::Add;
    case Op::Sub: return Opcode::Sub;
    case Op::Mul: return Opcode::Mul;
    case Op::Div: return Opcode::Div;
    case Op::Mod: return Opcode::Mod;
    case Op::Min: return Opcode::Min;
    case Op::Max: return Opcode::Max;
    case Op::Eq: return Opcode::Eq;
    case Op::Lt: return Opcode::Lt;
    case Op::Le: return Opcode::Le;
    case Op::And: return Opcode::And;
    case Op::Or: return Opcode::Or;
    default: bug("a plan cannot compute {}", toString(e));
  }
}

int32_t lastOf(const auto& table) { return static_cast<int32_t>(table.size()) - 1; }

}  // namespace

ProgramEncoder::ProgramEncoder(const Plan& plan, TableWriter& tables)
    : plan_(plan), tables_(tables), shapes_(plan), work_(plan) {
  cellOf(threadCount());
  for (const Steps* steps : {&plan.setup, &plan.steps}) {
    walk(*steps, [&](const Step& step) {
      if (const auto* launch = std::get_if<step::Launch>(&step)) lastLaunchOf_[launch->kernel] = launch;
    });
  }
}

void ProgramEncoder::encode(format::Header& header) {
  encodeSteps(plan_.setup);
  header.setupProgram = tables_.add(std::exchange(program_, {}));
  computed_.clear();
  header.shapeProgram = encodeShapeProgram();
  header.runProgram = encodeRunProgram();
  header.guards = tables_.add(guards_);
  header.launches = tables_.add(launches_);
  header.addresses = tables_.add(addresses_);
  header.frame = tables_.add(frame_);
  header.mostArguments = static_cast<int64_t>(mostArguments_);
}

bool ProgramEncoder::isShapeGuard(const Step& step) const {
  const auto* guard = std::get_if<step::Guard>(&step);
  return guard != nullptr && !shapes_.dependsOnData(guard->condition) &&
         !shapes_.dependsOnData(guard->values);
}

format::Table<format::Instruction> ProgramEncoder::encodeShapeProgram() {
  for (const Step& step : plan_.steps) {
    if (isShapeGuard(step)) encodeStep(std::get<step::Guard>(step));
  }
  for (const Endpoint& port : plan_.outputs) {
    for (const Expr dim : port.shape) {
      if (!shapes_.dependsOnData(dim)) compute(dim);
    }
  }
  return tables_.add(std::exchange(program_, {}));
}

format::Table<format::Instruction> ProgramEncoder::encodeRunProgram() {
  for (const Step& step : plan_.steps) {
    // No earlier, since the number of trips may depend on data.
    if (isWatched(step)) emit({Opcode::ExpectWork, compute(work_.repeatedIn(step))});
    if (!isShapeGuard(step)) std::visit([&](const auto& kind) { encodeStep(kind); }, step);
  }
  for (const Endpoint& port : plan_.outputs) compute(port.shape);
  return tables_.add(std::exchange(program_, {}));
}

void ProgramEncoder::encodeSteps(const Steps& steps) {
  for (const Step& step : steps) std::visit([&](const auto& kind) { encodeStep(kind); }, step);
}

void ProgramEncoder::encodeStep(const step::Guard& guard) {
  guards_.push_back({tables_.addText(guard.message), tables_.add(compute(guard.values))});
  emit({Opcode::Guard, lastOf(guards_), compute(guard.condition)});
}

void ProgramEncoder::encodeStep(const step::Reserve& reserve) {
  const Storage& storage = plan_.storages.at(reserve.storage);
  if (storage.kind != Storage::Kind::Output && !storage.slot) return;  // It has its room in the arena.
  emit({Opcode::Reserve, reserve.storage, compute(storage.bytes), reserve.keep});
}

void ProgramEncoder::encodeStep(const step::Launch& launch) {
  KILN_CHECK(launch.kernel < std::ssize(plan_.kernels));
  std::vector<format::Address> buffers;
  for (const Address& address : launch.buffers) buffers.push_back({address.storage, compute(address.offset)});
  launches_.push_back({tables_.add(buffers), tables_.add(compute(launch.scalars)), launch.function,
                       launch.kernel, compute(launch.blocks), compute(launch.sharedBytes),
                       work_.of(launch).before, work_.of(launch).after});
  mostArguments_ = std::max(mostArguments_, launch.buffers.size() + launch.scalars.size());
  emit({Opcode::Launch, lastOf(launches_)});
  if (lastLaunchOf_.at(launch.kernel) == &launch) emit({Opcode::EndOperation, launch.kernel});
}

void ProgramEncoder::encodeStep(const step::Copy& copy) {
  emit({Opcode::Copy, addAddress(copy.to), addAddress(copy.from), compute(copy.bytes)});
}

void ProgramEncoder::encodeStep(const step::Read& read) {
  emit({Opcode::Read, cellOf(read.symbol), addAddress(read.from), bytesOf(read.dtype)});
  computed_.clear();
}

void ProgramEncoder::encodeStep(const step::Draw& draw) {
  emit({Opcode::Draw, cellOf(draw.symbol), cellOf(draw.symbol->range.max)});
  computed_.clear();
}

void ProgramEncoder::encodeStep(const step::Assign& assign) {
  std::vector<int32_t> copies;  // A value may be one of the symbols that are being set.
  for (const Expr value : assign.values) emit({Opcode::Move, copies.emplace_back(newCell()), compute(value)});
  for (size_t i = 0; i < copies.size(); ++i) emit({Opcode::Move, cellOf(assign.symbols[i]), copies[i]});
  computed_.clear();
}

void ProgramEncoder::encodeStep(const step::If& branch) {
  const int32_t toOtherwise = emit({Opcode::JumpUnless, 0, compute(branch.condition)});
  encodeSteps(branch.then);
  const int32_t toEnd = emit({Opcode::Jump});
  program_[toOtherwise].a = label();
  encodeSteps(branch.otherwise);
  program_[toEnd].a = label();
}

void ProgramEncoder::encodeStep(const step::While& loop) {
  const int operation = loop.isOneKernel ? std::get<step::Launch>(loop.body.at(0)).kernel : -1;
  if (loop.isOneKernel) lastLaunchOf_[operation] = nullptr;
  const int32_t top = label();
  const int32_t toEnd = emit({Opcode::JumpUnless, 0, compute(loop.condition)});
  encodeSteps(loop.body);
  if (loop.trips) emit({Opcode::EndTrip, work_.of(loop.body)});
  emit({Opcode::Jump, top});
  program_[toEnd].a = label();
  if (loop.trips) emit({Opcode::EndTrips, work_.of(loop.body)});
  if (loop.isOneKernel) emit({Opcode::EndOperation, operation});
}

int32_t ProgramEncoder::newCell(int64_t value) {
  frame_.push_back(value);
  return lastOf(frame_);
}

int32_t ProgramEncoder::cellOf(Expr e) {
  if (e->definition.defined()) return cellOf(e->definition);
  const auto [entry, isNew] = cells_.try_emplace(e);
  // The runtime spends the lowest number on marking an overflow.
  if (isNew) entry->second = newCell(std::max(e.asInt().value_or(0), -INT64_MAX));
  return entry->second;
}

int32_t ProgramEncoder::compute(Expr e) {
  if (e->definition.defined()) return compute(e->definition);
  const int32_t cell = cellOf(e);
  if (e->op == Op::Const || e->op == Op::Var || !computed_.insert(e).second) return cell;
  const std::vector<int32_t> args = compute(e->args);
  if (e->op == Op::Select) {
    emit({Opcode::Select, cell, args[0], args[1], args[2]});
  } else if (e->op == Op::Not) {
    emit({Opcode::Eq, cell, args[0], cellOf(0)});
  } else {
    const Opcode opcode = opcodeOf(e);
    for (size_t i = 1; i < args.size(); ++i) emit({opcode, cell, i == 1 ? args[0] : cell, args[i]});
  }
  return cell;
}

std::vector<int32_t> ProgramEncoder::compute(const Exprs& all) {
  std::vector<int32_t> cells;
  for (const Expr e : all) cells.push_back(compute(e));
  return cells;
}

int32_t ProgramEncoder::addAddress(const Address& address) {
  addresses_.push_back({address.storage, compute(address.offset)});
  return lastOf(addresses_);
}

int32_t ProgramEncoder::emit(format::Instruction instruction) {
  program_.push_back(instruction);
  return lastOf(program_);
}

int32_t ProgramEncoder::label() {
  computed_.clear();
  return lastOf(program_) + 1;
}

}  // namespace kiln
