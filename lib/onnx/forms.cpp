#include "lib/onnx/forms.h"

#include <algorithm>
#include <span>

#include "lib/onnx/ops/idioms.h"
#include "lib/support/error.h"

namespace kiln::frontend {
namespace {

constexpr size_t kMostForms = 16;

// One branch, imported into a region of its own.
struct Arm {
  Arm(Scope& outer, Expr when) : region(&outer.region()), scope(outer, region), when(when) {}

  std::vector<Form> formsOf(size_t result) const {
    const Item& item = results[result];
    std::vector<Form> forms =
        item.forms.empty() ? std::vector<Form>{{true, item.tensor.shape()}} : item.forms;
    for (Form& form : forms) {
      if (std::ranges::any_of(joined(form.shape, {form.when}), [&](Expr size) { return isOwn(size); }))
        fail("{} a result, whose size depends on data too", kRankVaries);
      form.when = when && form.when;
    }
    return forms;
  }

  // Whether `size` has a value only inside the branch.
  bool isOwn(Expr size) const {
    const auto isInSize = [&](Expr symbol) { return dependsOn(size, symbol); };
    return std::ranges::any_of(region.graph.nodes, [&](const auto& node) {
      if (node->is("read_dim")) return isInSize(node->template get<Expr>("symbol"));
      return !node->regions.empty() && std::ranges::any_of(node->template get<Exprs>("defines"), isInSize);
    });
  }

  // The value of the outer region of which a result is only a reshape, if there is one.
  Value* sourceOf(size_t result) const {
    const Value* value = results[result].tensor.value();
    while (const Node* view = value->producedBy("reshape")) value = view->inputs[0];
    const auto param = std::ranges::find(region.graph.params, value, &std::unique_ptr<Value>::get);
    return param == region.graph.params.end()
               ? nullptr
               : region.captures()[param - region.graph.params.begin()].value();
  }

  bool onlyReshapes() const {
    return std::ranges::all_of(region.graph.nodes, [](const auto& node) {
      return node->is("reshape") || node->is("guard") || node->is("constant") || node->is("dims");
    });
  }

  void moveGuardsTo(GraphBuilder& g) const {
    for (const auto& node : region.graph.nodes) {
      if (node->is("guard"))
        g.require(!when || node->get<Expr>("condition"), node->get<std::string>("message"),
                  node->get<Exprs>("values"));
    }
  }

  Region region;
  Scope scope;
  Expr when;
  Items results;
};

// The elements of each of `wanted`. Branches that only reshape one tensor need not run.
Vals elementsOf(GraphBuilder& g, Arm& then, Arm& otherwise, const std::vector<size_t>& wanted) {
  Vals elements;
  const auto sharesSource = [&](size_t i) {
    return then.sourceOf(i) != nullptr && then.sourceOf(i) == otherwise.sourceOf(i);
  };
  if (then.onlyReshapes() && otherwise.onlyReshapes() && std::ranges::all_of(wanted, sharesSource)) {
    for (const Arm* arm : {&then, &otherwise}) arm->moveGuardsTo(g);
    for (const size_t i : wanted) elements.push_back(g.wrap(then.sourceOf(i)));
    return elements;
  }
  for (Arm* arm : {&then, &otherwise}) {
    for (const size_t i : wanted) {
      const Val x = arm->results[i].tensor;
      arm->region.graph.results.push_back(reshape(x, {x->type.size()}).value());
    }
  }
  return ifElse(cast(g.dim(select(then.when, 1, 0)), DType::Bool), then.region.captures(),
                std::move(then.region.graph), std::move(otherwise.region.graph));
}

// A form's own condition says that the elements fit, which a guard outside that condition could not.
Val inShape(Val elements, const Shape& shape) {
  return elements.shape() == shape ? elements
                                   : elements.builder().add("reshape", {elements}, {{"shape", shape}});
}

Items useForms(Scope& scope, Val elements, std::span<const Form> forms,
               const std::function<Items(Scope&, Val)>& use) {
  if (forms.size() == 1) return use(scope, inShape(scope.region().bring(elements), forms[0].shape));
  return eitherOf(
      scope, forms[0].when, [&](Scope& inner) { return useForms(inner, elements, forms.first(1), use); },
      [&](Scope& inner) { return useForms(inner, elements, forms.subspan(1), use); });
}

}  // namespace

Item inOneOf(Scope& scope, Val x, std::vector<Form> forms) {
  std::erase_if(forms, [](const Form& form) { return form.when == false; });
  Shape shape = forms.back().shape;
  if (std::ranges::all_of(forms, [&](const Form& form) { return form.shape.size() == shape.size(); })) {
    for (const Form& form : forms) {
      for (size_t axis = 0; axis < shape.size(); ++axis)
        shape[axis] = abbreviated(select(form.when, form.shape[axis], shape[axis]));
    }
    return inShape(x, shape);
  }
  scope.state().madeForms = true;
  if (forms.size() > kMostForms)
    fail("{} a tensor, which may take more than {} forms", kRankVaries, kMostForms);
  Item item(x);
  item.forms = std::move(forms);
  return item;
}

Items eitherOf(Scope& scope, Expr condition, const Branch& then, const Branch& otherwise) {
  // Both regions take the same parameters, so each brings in what the other does.
  Arm first(scope, condition), second(scope, !condition);
  first.results = then(first.scope);
  for (const Val& capture : first.region.captures()) second.region.bring(capture);
  second.results = otherwise(second.scope);
  for (const Val& capture : second.region.captures()) first.region.bring(capture);

  Items results(std::min(first.results.size(), second.results.size()));
  std::vector<size_t> wanted;
  std::vector<std::vector<Form>> forms;
  for (size_t i = 0; i < results.size(); ++i) {
    if (!first.results[i].present() && !second.results[i].present()) continue;
    if (!first.results[i].tensor.defined() || !second.results[i].tensor.defined())
      fail("{} a sequence's elements", kRankVaries);
    wanted.push_back(i);
    forms.push_back(joined(first.formsOf(i), second.formsOf(i)));
  }
  const Vals elements = elementsOf(scope.region().g, first, second, wanted);
  for (size_t i = 0; i < wanted.size(); ++i) results[wanted[i]] = inOneOf(scope, elements[i], forms[i]);
  return results;
}

Items forEachForm(Scope& scope, const Item& item, const std::function<Items(Scope&, Val)>& use) {
  std::vector<Form> usable;
  std::vector<std::pair<Expr, std::string>> refusals;
  for (const Form& form : item.forms) {
    try {
      Arm trial(scope, form.when);
      useForms(trial.scope, item.tensor, {&form, 1}, use);
      usable.push_back(form);
    } catch (const UserError& error) {
      refusals.emplace_back(form.when, error.what());
    }
  }
  if (usable.empty()) throw UserError(refusals.back().second);
  for (auto& [when, message] : refusals) {
    std::ranges::replace(message, '{', '(');  // In a guard's message, "{}" stands for a value.
    scope.region().g.require(!when, message);
  }
  return useForms(scope, item.tensor, usable, use);
}

}  // namespace kiln::frontend
