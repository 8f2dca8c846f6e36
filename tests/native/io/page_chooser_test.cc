#include "io/page_chooser.h"

#include "check.h"

namespace ckptfast {
namespace {

// The time for 1,000 blocks whose pages cost so much, as a multiple of the least possible.
double Overhead(PageChooser& chooser, double huge, double small) {
  double total = 0;
  for (int block = 0; block < 1000; ++block) {
    const PageChooser::Kind kind = chooser.Next();
    const double cost = kind == PageChooser::kHuge ? huge : small;
    chooser.Observe(kind, 1, cost);
    total += cost;
  }
  return total / (1000 * std::min(huge, small));
}

TEST(TheQuickerKindOfPageIsUsedAsTheirCostsChange) {
  PageChooser chooser;
  CHECK(Overhead(chooser, 0.06, 0.6) < 1.1);
  CHECK(Overhead(chooser, 5, 0.6) < 1.1);  // The huge pages come from the hypervisor.
  CHECK(Overhead(chooser, 5, 6) < 1.1);    // So do the small ones.
  CHECK(Overhead(chooser, 5, 0.6) < 1.3);
  CHECK(Overhead(chooser, 0.06, 0.6) < 2.5);
  CHECK(Overhead(chooser, 0.06, 0.6) < 1.1);
}

TEST(OneSlowHugePageChangesNothing) {
  PageChooser chooser;
  Overhead(chooser, 0.06, 0.6);
  chooser.Observe(PageChooser::kHuge, 1, 5);
  CHECK(Overhead(chooser, 0.06, 0.6) < 1.1);
}

TEST(ASystemWithoutHugePagesIsNotToldToAvoidThem) {
  PageChooser chooser;
  chooser.Observe(PageChooser::kSmall, 1, 0.6);
  CHECK(chooser.Next() == PageChooser::kHuge);
}

}  // namespace
}  // namespace ckptfast
