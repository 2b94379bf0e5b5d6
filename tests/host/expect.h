#pragma once

#include <cstdlib>
#include <iostream>

// Ends the program, with the values that show the case, unless the condition holds.
#define EXPECT(condition, ...) expect(condition, #condition, #__VA_ARGS__, __VA_ARGS__)

template <class... Values>
void expect(bool holds, const char* condition, const char* names, const Values&... values) {
  if (holds) return;
  std::cerr << "not true: " << condition << "\nfor " << names << " =";
  ((std::cerr << ' ' << values), ...) << '\n';
  std::exit(1);
}
