#include "libs/loops/tiles/tiles.h"

#include <map>

#include "hwy/targets.h"

namespace keyrail::loops::tiles {

const TileLoops& TileLoopsLike(const Loops& loops) {
  // Never destroyed: other threads may still run graphs while the process exits.
  static const auto* const tables = [] {
    std::map<std::string_view, TileLoops> all;
    for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
      for (const auto add : {AddMultiplyLoops, AddWindowLoops, AddWinogradLoops}) {
        add(target, all[hwy::TargetName(target)]);
      }
    }
    return new auto(std::move(all));
  }();
  return tables->at(loops.target);
}

}  // namespace keyrail::loops::tiles
