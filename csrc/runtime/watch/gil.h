// Tells when the GIL passes from one thread to the others, and when it comes back.
//
// A thread changes Python's objects only while it holds the GIL. So whoever compares an object at each of these moments
// knows which side has written it. While no other thread wakes up there is no such moment, and nothing is compared.
#pragma once

namespace fb {

// Listens for the thread that makes it. Both the constructor and the destructor need the GIL.
class GilListener {
 public:
  // `end_turn` is told whether the turn that has ended was this thread's own, or that of any number of other threads.
  // The thread that has just taken the GIL calls it, before CPython has made its thread state current. So `end_turn`
  // may read objects and take references to them, but must not make or free an object, raise an error or run Python.
  explicit GilListener(std::function<void(bool was_own)> end_turn);
  GilListener(const GilListener&) = delete;
  ~GilListener();

  // False if this build of Python could not be hooked, so that no listener is ever called.
  static bool works();

  // A forked child calls this, since it has only the thread that forked.
  static void forget_other_threads();

 private:
  static int signal(pthread_cond_t* condition) noexcept;

  const std::function<void(bool)> end_turn_;
  const pthread_t thread_ = pthread_self();
  bool is_own_turn_ = true;
};

}  // namespace fb
