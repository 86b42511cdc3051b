// Runs an AOTInductor package of a converted model without Python, on an input of ones.
//
// Usage: run_package LIBRARY PACKAGE N C D H W
#include <ATen/ops/ones.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>
#include <string>
#include <vector>

int main(int count, char** arguments) try {
  if (count != 8) throw std::invalid_argument("usage: run_package LIBRARY PACKAGE N C D H W");
  // Loading the library registers the operators. Linking it with --no-as-needed does the same.
  if (dlopen(arguments[1], RTLD_NOW) == nullptr) throw std::runtime_error(dlerror());

  std::vector<int64_t> shape;
  for (int i = 3; i < count; ++i) shape.push_back(std::stoll(arguments[i]));
  torch::inductor::AOTIModelPackageLoader model(arguments[2]);
  const at::Device device(model.get_metadata()["AOTI_DEVICE_KEY"]);
  std::cout << model.run({at::ones(shape, device)})[0].sum().item<double>() << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
