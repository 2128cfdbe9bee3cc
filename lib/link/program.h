// Turns a plan's steps into the instructions that the runtime walks.
//
// Each distinct expression has one cell in the frame, and is computed again only after something that may
// have changed its symbols.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "lib/estimate/work_shares.h"
#include "lib/kernel/plan.h"
#include "lib/link/endpoints.h"
#include "lib/link/table_writer.h"

namespace kiln {

class ProgramEncoder {
 public:
  ProgramEncoder(const Plan& plan, TableWriter& tables);

  /// The cell that holds `e` once it has been computed.
  int32_t cellOf(Expr e);
  /// Fills in the header's programs, the tables that they refer to, and the frame.
  void encode(format::Header& header);

 private:
  format::Table<format::Instruction> encodeShapeProgram();
  format::Table<format::Instruction> encodeRunProgram();
  bool isShapeGuard(const Step& step) const;

  void encodeSteps(const Steps& steps);
  void encodeStep(const step::Guard& guard);
  void encodeStep(const step::Reserve& reserve);
  void encodeStep(const step::Launch& launch);
  void encodeStep(const step::Copy& copy);
  void encodeStep(const step::Read& read);
  void encodeStep(const step::Draw& draw);
  void encodeStep(const step::Assign& assign);
  void encodeStep(const step::If& branch);
  void encodeStep(const step::While& loop);

  int32_t compute(Expr e);
  std::vector<int32_t> compute(const Exprs& all);
  int32_t newCell(int64_t value = 0);
  int32_t addAddress(const Address& address);
  /// Returns the instruction's number.
  int32_t emit(format::Instruction instruction);
  /// The number of the next instruction, which jumps may then lead to.
  int32_t label();

  const Plan& plan_;
  TableWriter& tables_;
  ShapeKnowledge shapes_;
  WorkShares work_;

  std::vector<int64_t> frame_;
  std::unordered_map<Expr, int32_t> cells_;
  std::unordered_set<Expr> computed_;
  std::unordered_map<int, const step::Launch*> lastLaunchOf_;

  std::vector<format::Instruction> program_;
  std::vector<format::Guard> guards_;
  std::vector<format::Launch> launches_;
  std::vector<format::Address> addresses_;
  size_t mostArguments_ = 0;
};

}  // namespace kiln
