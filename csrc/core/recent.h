// A cache that forgets its least recently used entry when it is full.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>

namespace dwconv3d {

// Any thread may call it. A value lives for as long as a caller holds it.
template <typename Key, typename Value>
class RecentCache {
 public:
  explicit RecentCache(size_t capacity) : capacity_(capacity) {}

  // make() runs outside the lock, so two threads that miss together both call it.
  template <typename Make>
  std::shared_ptr<const Value> get(const Key& key, Make make) {
    std::unique_lock lock(mutex_);
    auto found = entries_.find(key);
    if (found == entries_.end()) {
      lock.unlock();
      Entry entry{std::make_shared<const Value>(make()), {}};
      std::list<Key> node{key};
      lock.lock();
      entry.use = node.begin();
      bool added = false;
      std::tie(found, added) = entries_.try_emplace(key, std::move(entry));
      if (added) uses_.splice(uses_.end(), node);
    }
    uses_.splice(uses_.end(), uses_, found->second.use);
    auto value = found->second.value;
    if (entries_.size() > capacity_) {
      entries_.erase(uses_.front());
      uses_.pop_front();
    }
    return value;
  }

 private:
  struct Entry {
    std::shared_ptr<const Value> value;
    typename std::list<Key>::iterator use;
  };

  size_t capacity_;
  std::mutex mutex_;
  std::map<Key, Entry> entries_;
  std::list<Key> uses_;  // oldest first
};

}  // namespace dwconv3d
