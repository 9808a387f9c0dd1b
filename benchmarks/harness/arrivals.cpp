// Sends requests to a loopback port on a fixed schedule, whether or not earlier ones have been answered.
// It is compiled because it shares the cores with the server, and wrk has no open loop. arrivals.py runs it.
//
// Arguments: port, file of requests, id prefix, count, seconds between requests, most connections, the seconds
// after which a caller hangs up, and those after which no request starts. With no time between requests, each is
// due as soon as a connection is free. Output: an Outcome for each request.

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <fstream>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace {

constexpr int kNoReply = 0;
constexpr size_t kOpenedAhead = 64;
constexpr double kLeadSeconds = 0.02;  // in which the server accepts the connections that are opened ahead

struct Request {
  std::string bytes, id;
};

struct Outcome {
  double due = 0, ended = 0, status = kNoReply;
};

struct Connection {
  long number = -1;  // of the request in flight
  std::string renamed, head;
  std::string_view unsent;
  long unread = -1;  // of the reply's body, once its head is complete
};

[[noreturn]] void fail(const char* message) {
  std::fprintf(stderr, "%s\n", message);
  std::exit(1);
}

double now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

std::vector<Request> read_requests(const char* path) {
  std::ifstream file(path, std::ios::binary);
  std::vector<Request> requests;
  Request request;
  for (size_t size; file >> size >> request.id; requests.push_back(std::move(request))) {
    request.bytes.resize(size);
    file.ignore().read(request.bytes.data(), size);
  }
  if (requests.empty()) fail("There are no requests to send.");
  return requests;
}

class Load {
 public:
  explicit Load(char** arguments)
      : port_(std::atoi(arguments[1])),
        requests_(read_requests(arguments[2])),
        prefix_(arguments[3]),
        outcomes_(std::atol(arguments[4])),
        sockets_(outcomes_.size()),
        interval_(std::atof(arguments[5])),
        most_connections_(std::atol(arguments[6])),
        timeout_(std::atof(arguments[7])),
        duration_(std::atof(arguments[8])) {}

  const std::vector<Outcome>& run() {
    while (connections_.size() < std::min(kOpenedAhead, most_connections_)) open();
    const double start = now() + kLeadSeconds;
    for (size_t number = 0; number < outcomes_.size(); ++number) outcomes_[number].due = start + number * interval_;
    while (true) {
      if (now() > start + duration_) outcomes_.resize(next_);
      hang_up_on_late_replies();
      if (oldest_ == outcomes_.size()) return outcomes_;
      while (can_start() && outcomes_[next_].due <= now()) start_next();
      const double hang_up = outcomes_[oldest_].due + timeout_;
      handle_events(can_start() ? std::min(hang_up, outcomes_[next_].due) : hang_up);
    }
  }

 private:
  bool can_start() const {
    return next_ < outcomes_.size() && (!idle_.empty() || connections_.size() < most_connections_);
  }

  void open() {
    const int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), on = 1;
    const sockaddr_in address{AF_INET, htons(port_), {htonl(INADDR_LOOPBACK)}, {}};
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address) && errno != EINPROGRESS) {
      fail(std::strerror(errno));
    }
    epoll_event event{EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, {.fd = fd}};
    epoll_ctl(epoll_, EPOLL_CTL_ADD, fd, &event);
    connections_[fd];
    idle_.push_back(fd);
  }

  void drop(int fd) {
    if (const long number = connections_[fd].number; number >= 0) outcomes_[number].ended = now();
    connections_.erase(fd);
    std::erase(idle_, fd);
    close(fd);
  }

  void hang_up_on_late_replies() {
    for (; oldest_ < outcomes_.size(); ++oldest_) {
      Outcome& outcome = outcomes_[oldest_];
      if (outcome.ended) continue;
      if (now() < outcome.due + timeout_) return;
      if (oldest_ < next_) {
        drop(sockets_[oldest_]);
      } else {  // it never got a connection
        outcomes_[next_++].ended = now();
      }
    }
  }

  void start_next() {
    if (interval_ == 0) outcomes_[next_].due = now();
    if (idle_.empty()) open();
    const int fd = sockets_[next_] = idle_.back();
    idle_.pop_back();
    const Request& request = requests_[next_ % requests_.size()];
    Connection& connection = connections_[fd];
    connection.number = next_++;
    connection.unsent = request.bytes;
    if (request.id != "-") {
      char id[33];
      std::snprintf(id, sizeof id, "%s%016lx", prefix_, connection.number);
      std::string& bytes = connection.renamed = request.bytes;
      for (size_t at = 0; (at = bytes.find(request.id, at)) != bytes.npos; ++at) bytes.replace(at, 32, id);
      connection.unsent = bytes;
    }
    write(fd);
  }

  // A failure shows as an event on the socket, and is handled when that is read.
  void write(int fd) {
    std::string_view& unsent = connections_[fd].unsent;
    while (!unsent.empty()) {
      const ssize_t size = send(fd, unsent.data(), unsent.size(), MSG_NOSIGNAL);
      if (size < 0) return;
      unsent.remove_prefix(size);
    }
  }

  void read(int fd, bool closing) {
    static char buffer[1 << 18];
    while (true) {
      const ssize_t size = recv(fd, buffer, sizeof buffer, 0);
      if (size < 0 && errno == EAGAIN) return;
      Connection& connection = connections_[fd];
      if (size <= 0 || connection.number < 0) return drop(fd);
      if (!completes_reply(connection, {buffer, static_cast<size_t>(size)})) continue;
      Outcome& outcome = outcomes_[connection.number];
      outcome.ended = now();
      outcome.status = std::atoi(connection.head.c_str() + std::strlen("HTTP/1.1 "));
      connection.number = connection.unread = -1;
      if (closing || !connection.unsent.empty() || strcasestr(connection.head.c_str(), "\nconnection: close")) {
        return drop(fd);
      }
      connection.head.clear();
      return idle_.push_back(fd);
    }
  }

  static bool completes_reply(Connection& connection, std::string_view bytes) {
    if (connection.unread >= 0) return (connection.unread -= bytes.size()) <= 0;
    std::string& head = connection.head.append(bytes);
    const size_t end = head.find("\r\n\r\n");
    if (end == head.npos) return false;
    const long received = head.size() - end - 4;
    head.resize(end);
    const char* field = strcasestr(head.c_str(), "\ncontent-length:");
    if (!field) fail("A reply has no Content-Length.");
    return (connection.unread = std::atol(std::strchr(field, ':') + 1) - received) <= 0;
  }

  void handle_events(double until) {
    // epoll_wait counts whole milliseconds, which is longer than a small model's request.
    const long nanoseconds = std::max(0.0, until - now()) * 1e9;
    const timespec timeout{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
    pollfd ready{epoll_, POLLIN, 0};
    if (ppoll(&ready, 1, &timeout, nullptr) <= 0) return;
    epoll_event events[256];
    const int count = epoll_wait(epoll_, events, std::size(events), 0);
    for (int i = 0; i < count; ++i) {
      const int fd = events[i].data.fd;
      const bool closing = events[i].events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR);
      if (events[i].events & EPOLLOUT) write(fd);
      if (closing || events[i].events & EPOLLIN) read(fd, closing);
    }
  }

  const uint16_t port_;
  const std::vector<Request> requests_;
  const char* const prefix_;
  std::vector<Outcome> outcomes_;
  std::vector<int> sockets_;  // by request
  const double interval_;
  const size_t most_connections_;
  const double timeout_, duration_;
  const int epoll_ = epoll_create1(0);
  std::unordered_map<int, Connection> connections_;
  std::vector<int> idle_;
  size_t oldest_ = 0, next_ = 0;  // the first request that has not ended, and the first that has not started
};

}  // namespace

int main(int count, char** arguments) {
  if (count != 9) fail("Run this through arrivals.py.");
  prctl(PR_SET_TIMERSLACK, 1);  // or the kernel may wake it 50 us late, which would count as latency
  Load load(arguments);
  const std::vector<Outcome>& outcomes = load.run();
  return std::fwrite(outcomes.data(), sizeof(Outcome), outcomes.size(), stdout) != outcomes.size();
}
