#include "pp/control/control_network.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <future>
#include <numeric>
#include <thread>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr double kPatience = 30;

class MemoryStore {
 public:
  StoreReply perform(const StoreCall& call) {
    const std::scoped_lock lock(mutex_);
    if (lost_) throw Error("connection reset");
    const auto found = values_.find(call.key);
    switch (call.op) {
      case StoreCall::Op::kSet:
        values_[call.key] = call.value;
        break;
      case StoreCall::Op::kAppend:
        values_[call.key] += call.value;
        break;
      case StoreCall::Op::kIncrement:
        return values_[call.key] = cat(found == values_.end() ? 1 : std::stoi(found->second) + 1);
      case StoreCall::Op::kPeek:
        return found == values_.end() ? StoreReply() : found->second;
      case StoreCall::Op::kDelete:
        values_.erase(call.key);
    }
    return std::nullopt;
  }

  size_t keys() {
    const std::scoped_lock lock(mutex_);
    return values_.size();
  }

  void lose() {
    const std::scoped_lock lock(mutex_);
    lost_ = true;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::string> values_;
  bool lost_ = false;
};

/// A network with the thread that makes its Store calls. Its global rank is 10 more than `rank`.
class Member {
 public:
  Member(MemoryStore& store, int64_t size, int64_t rank, double timeout)
      : network(members(size), rank, timeout), calls([this, &store] {
          try {
            StoreReply reply;
            while (const auto call = network.next_call(reply)) reply = store.perform(*call);
          } catch (const Error& error) {
            network.lose_store(error.what());
          }
        }) {}
  ~Member() { network.close(); }

  ControlLinks& links() {
    EXPECT_TRUE(network.await_links(std::chrono::duration<double>(kPatience)));
    return network.links();
  }

  ControlNetwork network;
  std::jthread calls;

 private:
  static std::vector<int64_t> members(int64_t size) {
    std::vector<int64_t> all(size);
    std::iota(all.begin(), all.end(), 10);
    return all;
  }
};

class Ring : public testing::Test {
 protected:
  /// The ranks in `hidden` listen on no interface, so their callers go through the Store.
  void start(int64_t size, const std::set<int64_t>& hidden = {}, int64_t absent = -1) {
    ranks.clear();
    ranks.resize(size);
    for (int64_t rank = 0; rank < size; ++rank) {
      ::setenv("GLOO_SOCKET_IFNAME", hidden.contains(rank) ? "absent0" : "lo", 1);
      if (rank == absent) continue;
      ranks[rank] = std::make_unique<Member>(store, size, rank, absent < 0 ? kPatience : 1);
    }
  }

  /// Every rank, on a thread of its own, sends to every other and then takes part in an exchange.
  void talk(size_t bytes = 10) {
    const Topic topic{Subject::kNote, 1};
    const auto message = [bytes](int64_t from, int64_t to) {
      return cat(from, '>', to) + std::string(bytes, '\0') + "\xff\n";
    };
    std::vector<std::future<void>> talking;
    talking.reserve(ranks.size());
    for (const auto& member : ranks) {
      talking.push_back(std::async(std::launch::async, [&] {
        ControlLinks& links = member->links();
        for (int64_t to = 0; to < links.size(); ++to)
          links.send(to, topic, message(links.rank(), to));
        const std::vector<std::string> all = exchange(links, cat(links.rank()), "test", kPatience);
        for (int64_t from = 0; from < links.size(); ++from) {
          EXPECT_EQ(all.at(from), cat(from));
          EXPECT_TRUE(receive(links, from, topic, "note", kPatience) ==
                      message(from, links.rank()));
        }
        member->network.flush();
      }));
    }
    for (std::future<void>& each : talking) each.get();
  }

  auto waiting_of(int64_t rank) {
    return [this, rank] { ranks[rank]->links(); };
  }

  MemoryStore store;
  std::vector<std::unique_ptr<Member>> ranks;
};

TEST_F(Ring, OfAnySizeCarriesMessagesAndLeavesOneKey) {
  size_t attempts = 0;
  for (const int64_t size : {2, 3, 5}) {
    start(size);
    talk();
    ranks.clear();
    EXPECT_EQ(store.keys(), ++attempts);
  }
}

TEST_F(Ring, OfOneNeedsNoStore) {
  store.lose();
  start(1);
  talk();
}

TEST_F(Ring, NeedsNoStoreOnceItsLinksAreDirect) {
  start(3);
  for (const auto& member : ranks) member->calls.join();
  store.lose();
  talk();
}

TEST_F(Ring, GoesThroughTheStoreWhereARankCannotBeReached) {
  start(4, {1, 2});
  talk();
  start(2, {1});
  talk(1'100'000);
}

TEST_F(Ring, NamesAnAbsentRankAndThenStartsAgainOnTheSameStore) {
  for (const int64_t absent : {0, 2}) {
    start(3, {}, absent);
    EXPECT_THAT(waiting_of(1), ThrowsMessage<Error>(HasSubstr(cat(10 + absent, " did not reach"))));
  }
  start(3);
  talk();
}

TEST_F(Ring, NamesAStoreThatIsLost) {
  start(2, {}, 0);
  store.lose();
  EXPECT_THAT(waiting_of(1), ThrowsMessage<Error>(HasSubstr("Store stopped answering")));
}

TEST_F(Ring, LosesALinkWithTheStoreThatCarriesIt) {
  start(2, {1});
  talk();
  store.lose();
  EXPECT_THAT([&] { receive(ranks[0]->links(), 1, Topic(), "note", kPatience); },
              ThrowsMessage<Error>(HasSubstr("lost the link to rank 11")));
}

TEST_F(Ring, NamesANeighbourThatHasLeft) {
  start(3);
  talk();
  ranks[1].reset();
  EXPECT_THAT([&] { receive(ranks[0]->links(), 1, Topic(), "note", kPatience); },
              ThrowsMessage<Error>(HasSubstr("lost the link to rank 11")));
}

TEST_F(Ring, TellsEveryRankWhyOneStopped) {
  start(4, {2});
  ranks[1]->links().abort("out of memory");
  for (const auto& member : ranks) {
    EXPECT_EQ(member->links().failure(30s), "rank 11 stopped: out of memory");
  }
}

}  // namespace
}  // namespace preshape
