#include "lib/link/c_header.h"

#include "lib/link/embedded.h"
#include "lib/link/endpoints.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

constexpr std::string_view kTemplate = R"(/* A model compiled by Kiln for {target}.
 *
{ports} */
{abi}
#ifndef KILN_MODEL_{p}_H_
#define KILN_MODEL_{p}_H_

#ifdef __cplusplus
extern "C" {{
#endif

enum {{ {p}_input_count = {inputs}, {p}_output_count = {outputs} }};

const KilnApi* {p}_api(uint32_t abi_version);

/* KilnApi, above, tells what each of these does, and has the rest. */
static inline KilnStatus {p}_describe_input(int32_t index, KilnPort* port) {{
  return {p}_api(KILN_ABI_VERSION)->describe_port(KILN_INPUT, index, port);
}}
static inline KilnStatus {p}_describe_output(int32_t index, KilnPort* port) {{
  return {p}_api(KILN_ABI_VERSION)->describe_port(KILN_OUTPUT, index, port);
}}
static inline KilnStatus {p}_describe_input_dim(int32_t index, int32_t axis, KilnDim* dim) {{
  return {p}_api(KILN_ABI_VERSION)->describe_dim(KILN_INPUT, index, axis, dim);
}}
static inline KilnStatus {p}_create(const KilnOptions* options, KilnContext** context) {{
  return {p}_api(KILN_ABI_VERSION)->create(options, context);
}}
static inline KilnStatus {p}_set_shapes(KilnContext* context, const DLTensor* inputs) {{
  return {p}_api(KILN_ABI_VERSION)->set_shapes(context, inputs);
}}
static inline KilnStatus {p}_output_shape(KilnContext* context, int32_t index, int64_t* shape) {{
  return {p}_api(KILN_ABI_VERSION)->output_shape(context, index, shape);
}}
static inline KilnStatus {p}_run(KilnContext* context, const DLTensor* inputs, DLTensor* outputs) {{
  return {p}_api(KILN_ABI_VERSION)->run(context, inputs, outputs, NULL);
}}
static inline const char* {p}_last_error(const KilnContext* context) {{
  return {p}_api(KILN_ABI_VERSION)->last_error(context);
}}
static inline void {p}_destroy(KilnContext* context) {{ {p}_api(KILN_ABI_VERSION)->destroy(context); }}

#ifdef __cplusplus
}}
#endif

#endif /* KILN_MODEL_{p}_H_ */
)";

std::string listPorts(std::string_view role, const std::vector<Endpoint>& ports) {
  const auto dimText = [](Expr dim) { return dim.isConst() ? toString(dim) : quote(describeDim(dim).name); };
  std::string text;
  for (size_t i = 0; i < ports.size(); ++i) {
    text += fmt::format(" * {} {}: {} {}[{}]\n", role, i, quote(ports[i].name), nameOf(ports[i].dtype),
                        join(ports[i].shape, ", ", dimText));
  }
  return text;
}

}  // namespace

std::string cHeader(const Plan& plan, const Target& target, const std::string& prefix) {
  return fmt::format(fmt::runtime(kTemplate), fmt::arg("target", target.key()),
                     fmt::arg("ports", listPorts("input", plan.inputs) + listPorts("output", plan.outputs)),
                     fmt::arg("abi", abiHeader()), fmt::arg("p", prefix),
                     fmt::arg("inputs", plan.inputs.size()), fmt::arg("outputs", plan.outputs.size()));
}

}  // namespace kiln
